from pathlib import Path

import programs
import pytest
import setuptools  # noqa: F401 (it provides the distutils that torchviz imports)
import torch
import torchviz
from helpers import dot_network, isomorphic, needs_constants, svg_text
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_graphviz import make_dot, trace

pytestmark = pytest.mark.filterwarnings("ignore:distutils")


@needs_constants
@given(programs.programs, st.integers(1, 3), st.booleans(), st.booleans(), st.sampled_from([0, 8, 50]), st.booleans())
def test_the_same_drawing_as_torchviz(program, count, show_attrs, show_saved, width, named):
    params = programs.leaves()
    outputs = tuple(programs.run(program, params.values())[-count:])
    arguments = outputs if count > 1 else outputs[0], params if named else None, show_attrs, show_saved, width
    ours, theirs = make_dot(*arguments), torchviz.make_dot(*arguments)
    assert isomorphic(dot_network(ours.source), dot_network(theirs.source))
    assert (ours.node_attr, ours.graph_attr) == (theirs.node_attr, theirs.graph_attr)


@given(programs.programs.map(lambda program: [step for step in program if step[0] != len(programs.OPS) - 1]))
def test_the_complete_dot_has_torchvizs_look(program):
    model = nn.ParameterDict(programs.leaves())
    output = programs.run(program, model.values())[-1].sin().contiguous().view(9)
    theirs = torchviz.make_dot(output, dict(model.named_parameters()))
    trace(output, model).save("complete.dot")
    assert isomorphic(dot_network(Path("complete.dot").read_text("utf-8")), dot_network(theirs.source))


def test_it_does_not_rerun_a_checkpointed_block():
    norm = nn.BatchNorm1d(3)
    out = checkpoint(norm, torch.randn(4, 3, requires_grad=True), use_reentrant=False)
    source = make_dot(out, show_attrs=True, show_saved=True).source
    assert norm.num_batches_tracked == 1
    assert "[saved tensor]" in source
    assert "input\n (?)" in source
    torchviz.make_dot(out, show_saved=True)
    assert norm.num_batches_tracked > 1


def test_it_needs_no_recursion_and_works_after_backward():
    x = torch.ones(1, requires_grad=True)
    for _ in range(3000):
        x = x.sin()
    x.backward()
    assert make_dot(x, show_attrs=True, show_saved=True).source.count("SinBackward0") == 3000


def test_names_stay_text():
    name, w = '<b>"a:b" \\N &lt;', torch.ones(1, requires_grad=True)
    assert name in svg_text(make_dot(w.sin(), {name: w}).pipe(format="svg"))


def test_a_subclass_that_rewraps_its_results():
    class Rewrapping(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **(kwargs or {}))
                return result.as_subclass(cls) if isinstance(result, torch.Tensor) else result

    output = torch.ones(2, requires_grad=True).sin().as_subclass(Rewrapping)
    assert make_dot(output, show_saved=True).source.count("Backward0") == 2  # Sin and Alias
    assert trace(output).ops == 2
    leaf = torch.ones(2).as_subclass(Rewrapping)
    leaf.requires_grad = True
    assert (trace(leaf).ops, trace(leaf).leaves) == (0, 1)
