"""What only a fresh interpreter shows: imports, hash seeds, the terminal, and the end of Python."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import Stack, files_in, mlp, recorded, save_run


def test_colour_only_on_a_terminal():
    command = [sys.executable, "-m", "lightning_graphviz", "diff", save_run("a", Stack(2)), save_run("b", Stack(3))]
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    assert b"\033" not in subprocess.run(command, capture_output=True, env=env).stdout
    assert b"\\u2192" in subprocess.run(command, capture_output=True, env={**env, "PYTHONIOENCODING": "ascii"}).stdout
    ours, theirs = pty.openpty()
    assert subprocess.run(command, stdout=theirs, env=env).returncode == 1
    os.close(theirs)
    assert b"\033[1m1 change" in os.read(ours, 1000)


@pytest.mark.parametrize(
    "code",
    [
        "from lightning_graphviz.cli import main; main(['diff', 'logs', 'logs', '-o', 'a.svg'])",
        "import lightning_graphviz.outputs.tensorboard.source, lightning_graphviz.outputs.page.serve",
    ],
)
def test_reading_needs_no_torch(code):
    save_run("a", mlp())
    check = "; import sys; assert not {'torch', 'pytorch_lightning', 'lightning'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code + check], check=True)


def test_the_plugin_imports_nothing_until_it_is_used():
    code = "import sys, tensorboard.plugins.base_plugin; before = set(sys.modules); "
    code += "import lightning_graphviz.outputs.tensorboard.plugin; print(*set(sys.modules) - before)"
    added = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert sorted(name for name in added if name.partition(".")[0] not in sys.stdlib_module_names) == [
        "lightning_graphviz",
        "lightning_graphviz.outputs",
        "lightning_graphviz.outputs.tensorboard",
        "lightning_graphviz.outputs.tensorboard.plugin",
        "lightning_graphviz.values",
        "lightning_graphviz.values.showable",
    ]


def test_dot_is_byte_identical_in_another_process_with_another_seed():
    script = "import torch, helpers as h; torch.manual_seed(7); torch.ones(1, requires_grad=True).sin(); "
    script += "h.recorded(h.Stack(3), torch.randn(2, 4)).save('other.dot')"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "7"}
    subprocess.run([sys.executable, "-c", script], check=True, env=env)
    recorded(Stack(3), torch.randn(2, 4)).save("here.dot")
    assert Path("here.dot").read_bytes() == Path("other.dot").read_bytes()


def test_a_fabric_script_gets_its_files_when_python_ends():
    script = """
import torch, lightning_fabric, lightning_graphviz
fabric = lightning_fabric.Fabric(accelerator="cpu", callbacks=[lightning_graphviz.GraphCallback()])
model = fabric.setup(torch.nn.Linear(2, 1))
fabric.backward(model(torch.ones(2)).sum())
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "loss.png" in files_in("graphs/step=0")


def test_transformers_is_imported_only_for_its_callback():
    code = "import sys; sys.modules['transformers'] = None; import lightning_graphviz as g; g.TransformersCallback()"
    assert (
        "needs the package transformers"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_without_lightning_the_console_says_where_the_files_are_and_what_differs():
    code = """if True:
        import sys, torch
        from lightning_graphviz import watch
        for last in (torch.sum, torch.mean):
            with watch(net := torch.nn.Linear(2, 2), baseline="previous"):
                last(net(torch.ones(2))).backward()
        assert "pytorch_lightning" not in sys.modules
    """
    told = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    assert "the graph of step 0 is in runs" in told
    assert "Sum → Mean" in told
