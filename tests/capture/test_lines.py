"""Each op's file and line, which are noted by default."""

import inspect
import sys
import weakref
from contextlib import ExitStack
from pathlib import Path

import lightning_fabric
import torch
from helpers import Lit, captured, mlp, no_listener
from torch.nn import functional as F

from lightning_graphviz import GraphCallback, record
from lightning_graphviz.values.ops import op_name


def step(m, x, y):
    made = m.net(x)
    made = made.sigmoid()
    return F.mse_loss(made, y)


def lines_by_op(graph):
    return {op_name(node.name): node.source for node in graph.nodes if node.kind == "op"}


def test_each_op_has_the_line_of_the_users_own_code(monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parent)
    first = inspect.getsourcelines(step)[1]
    lines = lines_by_op(captured(Lit(step), default_root_dir=tmp_path).graphs[0])
    assert {op: Path(lines[op]).name for op in ("Tanh", "Sigmoid", "MseLoss")} == {
        "Tanh": f"test_lines.py:{first + 1}",
        "Sigmoid": f"test_lines.py:{first + 2}",
        "MseLoss": f"test_lines.py:{first + 3}",
    }


def test_no_stored_file_tells_where_the_project_is(tmp_path):
    capture = captured(Lit(step), default_root_dir=tmp_path)
    assert all(lines_by_op(capture.graphs[0]).values())
    project = str(Path(__file__).parents[2]).encode()
    assert not [path for path in tmp_path.rglob("*.*") if path.suffix != ".ckpt" and project in path.read_bytes()]


def test_a_debugger_keeps_its_events_and_we_note_the_same_lines():
    seen = []

    def debugger(frame, event, _argument):
        if frame.f_code is step.__code__:
            seen.append(event)
            return debugger
        return None

    model, before = Lit(step), sys.gettrace()
    sys.settrace(debugger)
    try:
        graph = captured(model, max_steps=1).graphs[0]
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert seen == ["call", "line", "line", "line", "return"]
    assert set(lines_by_op(graph).values()) == set(lines_by_op(captured(Lit(step)).graphs[0]).values()) != {""}
    assert [term.name for term in graph.terms] == ["MseLoss"]


def test_a_recording_leaves_no_tracer_behind():
    model = mlp()
    with record(model) as recording:
        loss = model(torch.randn(2, 4)).sum()
    assert all(lines_by_op(recording.trace(loss)).values())
    assert no_listener()
    assert sys.gettrace() is None
    assert sys._getframe().f_trace is None


def test_variables_that_were_read_are_freed_when_deleted():
    model = mlp()
    with record(model) as recording:
        hidden = model(torch.randn(2, 4))
        recording.trace(hidden.sum())
        watched = weakref.ref(hidden)
        del hidden
        assert watched() is None


def test_a_recording_that_is_ended_by_a_finalizer_leaves_the_variables_alone():
    model, owner, kept = mlp(), torch.ones(2), "kept"
    with ExitStack() as stack:
        recording = stack.enter_context(record(model))
        weakref.finalize(owner, stack.close)
        recording.trace(model(torch.randn(2, 4)).sum())
        del owner
        assert kept == "kept"
        assert no_listener()


def test_a_function_that_ran_often_without_gradients_still_has_its_lines():
    def act(m, x):
        return m.net(x).sigmoid()

    def rollout(m, x, y):
        with torch.no_grad():
            for _ in range(50):
                act(m, x)
        return F.mse_loss(act(m, x), y)

    lines = lines_by_op(captured(Lit(rollout)).graphs[0])
    assert lines["Sigmoid"].endswith(f":{act.__code__.co_firstlineno + 1}")


def test_an_installed_model_has_its_own_lines_and_not_that_of_the_fit(tmp_path):
    library = {"F": F, "__name__": "library"}
    exec(compile(inspect.getsource(step), str(tmp_path / "site-packages" / "library.py"), "exec"), library)

    class Installed(Lit):
        training_step = eval(compile("lambda m, batch, _: step(m, *batch)", "site-packages/base.py", "eval"), library)

    assert lines_by_op(captured(Installed()).graphs[0])["Sigmoid"] == "library.py:3"


def test_a_fabric_loop_keeps_nothing_of_its_first_batch():
    fabric, model = lightning_fabric.Fabric(accelerator="cpu", callbacks=[GraphCallback()]), mlp()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    outputs = []
    for _ in range(5):
        output = model(torch.ones(2, 4))
        outputs.append(weakref.ref(output))
        optimizer.zero_grad()
        fabric.backward(output.sum())
        optimizer.step()
    assert [ref() is not None for ref in outputs] == [False] * 4 + [True]
