"""The compiler does the same work beside us as alone, and compiled training gives the same weights."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from helpers import (
    SHOWS_SAVED,
    Lit,
    Net,
    adam,
    drawn,
    fit,
    in_child,
    mlp,
    no_listener,
    op_names,
    regress,
    svg_text,
    update,
)
from noisy_models import noisy, outcome
from torch import nn
from torch._dynamo import compiled_autograd, convert_frame
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import lightning_graphviz
from lightning_graphviz import GraphCallback, load, watch


def compiled(how, backend):
    options = {"backend": backend, "fullgraph": how != "whole"}
    model = Lit(lambda m, x, y: regress(m, m.first(x), y), first=mlp(4, 4), net=noisy())
    if how == "whole":
        return torch.compile(model, **options)
    if how == "part":
        model.net = torch.compile(model.net, **options)
    elif how == "in place":
        model.net = Net(lambda m, x: m.inner(x), inner=model.net)
        model.net.compile(**options)
    else:
        model.step = torch.compile(model.step, **options)
    return model


@pytest.mark.parametrize(
    ("how", "backend"),
    [*((how, "aot_eager") for how in ("whole", "part", "in place", "function")), ("part", "inductor")],
)
def test_torch_compile_is_not_disturbed(how, backend):
    results = []
    for callback in (False, GraphCallback(every_n_steps=2)):
        torch.compiler.reset()
        counter = CompileCounterWithBackend(backend)
        trainer, tensors, _ = outcome(lambda: compiled(how, counter), dict, callback)  # noqa: B023
        results.append((counter.frame_count, tensors))
    assert results[0][0] > 0
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)
    assert trainer.warned == []
    assert not [text for text in trainer.caught if "hooks" in text]
    capture = load(trainer.log_dir)
    assert "CompiledFunction" in op_names(capture.graph())
    assert not [p.name for p in capture.model.parameters if "_orig_mod" in p.name]
    text = svg_text(drawn(capture))
    assert "compiled" in text
    if backend == "aot_eager" and SHOWS_SAVED:  # inductor's cache may be warm; torch 2.4 shows neither
        assert "2 · ReLU" in text and "hidden" not in text


def manual(backward=None):
    return Lit(lambda m, x, y: update(m, m.optimizers(), regress(m, x, y), backward), manual=True)


def with_compiled_autograd():
    backward = torch.compile(lambda m, x, y: m.net(x).pow(2).mean().backward(), backend="aot_eager")
    return Lit(backward, manual=True)


def compiled_backward(loss):
    enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable
    with enable(torch.compile(backend="eager")):
        torch.autograd.backward(loss)


def with_compiled_autograd_in_a_hook():
    model = Lit()
    model.backward = compiled_backward
    return model


def with_compiled_optimizer():
    def step(m, x, y):
        regress(m, x, y).backward()
        compiled_step(m.optimizers().optimizer)

    compiled_step = torch.compile(lambda optimizer: (optimizer.step(), optimizer.zero_grad()), backend="eager")
    return Lit(step, lambda m: torch.optim.SGD(m.parameters(), 0.1), manual=True)


def exporting(m, x, y):
    torch.export.export(m.net, (x,), strict=m.batch_idx == 0)
    return regress(m, x, y)


def with_a_break():
    model = Lit(net=nn.Sequential(mlp(4, 4), mlp()))
    model.net[0].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    model.net = torch.compile(model.net, backend="eager")
    return model


COMPILED = {
    "manual optimization": lambda: torch.compile(manual(), backend="eager"),
    "raw backward": lambda: torch.compile(manual(torch.Tensor.backward), backend="eager"),
    "graph break": with_a_break,
    "compiled autograd": with_compiled_autograd,
    "compiled autograd in a hook": with_compiled_autograd_in_a_hook,
    "compiled autograd in a raw backward": lambda: manual(compiled_backward),
    "compiled optimizer": with_compiled_optimizer,
    "export": lambda: Lit(exporting),
}


@pytest.mark.parametrize("name", COMPILED)
def test_the_compiler_sees_none_of_our_code_and_does_the_same_work(name, monkeypatch):
    compiled, real = [], convert_frame._compile
    monkeypatch.setattr(convert_frame, "_compile", lambda code, *a, **k: compiled.append(code) or real(code, *a, **k))
    if not hasattr(compiled_autograd, "_enable") and name.startswith("compiled autograd in"):
        pytest.skip("this torch turns compiled autograd on in another way")
    results = []
    for callback in (pl.Callback(), GraphCallback(every_n_steps=2)):
        torch.compiler.reset()
        counters.clear()
        compiled.clear()
        torch.manual_seed(0)
        with torch._dynamo.config.patch(compiled_autograd=name == "compiled autograd"):
            trainer = fit(model := COMPILED[name](), callback, max_steps=-1, max_epochs=1, limit_train_batches=3)
        recompiles = len(compiled) - len(set(compiled))
        counts = counters["stats"]["unique_graphs"], counters["graph_break"].total(), recompiles
        results.append((counts, [parameter.tolist() for parameter in model.parameters()]))
    assert results[1] == results[0]
    assert compiled or name == "export"
    assert not [code for code in compiled if code.co_filename.startswith(str(Path(lightning_graphviz.__file__).parent))]
    assert (trainer.warned, load(trainer.log_dir).graph().leaves) == ([], len(list(model.parameters())))


def test_the_tape_does_not_end_inside_a_compiled_step():
    def run(context):
        torch.manual_seed(0)
        net, x = mlp(), torch.ones(2, 4)
        optimizer = adam(net)
        step = torch.compile(
            lambda: update(None, optimizer, net(x).square().mean(), torch.Tensor.backward), backend="aot_eager"
        )
        with context(net, optimizer):
            for _ in range(5):
                step()
        return net[0].weight.tolist(), no_listener()

    assert in_child(lambda: run(watch)) == in_child(lambda: run(lambda *_: nullcontext()))
