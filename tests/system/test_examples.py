import importlib
import re
import runpy
from pathlib import Path

import pytest
import torch
from helpers import dot_network, isomorphic, needs_shapes, svg_boxes

from lightning_graphviz import GraphWarning, diff, load, make_dot, trace

EXAMPLES = Path(__file__).parents[2] / "examples"
INPUTS = {
    "atari": ("Atari", [(1, 4, 84, 84)]),
    "ppo": ("PPO", [(1, 25)]),
    "sac": ("SAC", [(1, 3)]),
    "registration": ("Registration", [(1, 1, 4, 8, 8), (1, 1, 4, 8, 8)]),
    "ranker": ("Ranker", [(1, 5)]),
}


def outputs_of(name):
    kind, shapes = INPUTS[name]
    model = getattr(importlib.import_module(name), kind)()
    outputs = model(*map(torch.rand, shapes))
    return model, outputs[0] if name == "sac" else outputs


def labelled(network, start):
    return [name for name, (label, _) in network.nodes(data="look") if label.startswith(start)]


def fuse_convolutions(network):
    """CudnnConvolution + ReshapeAlias + Add is now one Convolution."""
    for add in labelled(network, "AddBackward0"):
        for part in list(network.predecessors(add)):
            network.add_edges_from([(source, add) for source in network.predecessors(part)], look="[]")
            network.remove_node(part)
        network.nodes[add]["look"] = ("ConvolutionBackward0", None)


def modernise(network):
    """Number the ops, add the accumulators, and give the output its own node."""
    for name, (label, colour) in list(network.nodes(data="look")):
        if colour == "lightblue":
            network.add_edges_from([(f"{name}+", user) for user in network.successors(name)], look="[]")
            network.remove_edges_from(list(network.out_edges(name)))
        else:
            network.nodes[name]["look"] = (label.removesuffix("0") + "0", None)
        if colour:
            network.add_node(f"{name}+", look=("AccumulateGrad", None) if colour == "lightblue" else ("\n()", colour))
            network.add_edge(name, f"{name}+", look="[]")


def shrink_volume(network):
    for name, (label, colour) in network.nodes(data="look"):
        network.nodes[name]["look"] = (label.replace("64, 192, 192", "4, 8, 8"), colour)


@pytest.mark.parametrize(
    ("name", "update", "nodes"),
    [
        ("atari", fuse_convolutions, 34),
        ("ppo", None, 55),
        ("sac", modernise, 66),
        ("registration", shrink_volume, 141),
        ("ranker", None, 109),
    ],
)
def test_an_example_rebuilds_its_reference_graph(name, update, nodes, shared):
    model, outputs = outputs_of(name)
    ours = dot_network(make_dot(outputs, None if name == "sac" else dict(model.named_parameters())).source)
    reference = dot_network((shared / "reference" / f"{name}.dot").read_text())
    if update:
        update(reference)
    assert len(ours) == nodes
    assert isomorphic(ours, reference)


@pytest.mark.parametrize("name", INPUTS)
def test_a_reference_file_is_the_same_as_todays_trace(name, shared):
    model, outputs = outputs_of(name)
    assert not diff(shared / "reference" / f"{name}.dot", trace(outputs, model))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*INPUTS, "vae"])
@pytest.mark.pictures
def test_an_example_runs_and_is_healthy(name):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    capture = load("lightning_logs")
    assert [graph.name for graph in capture.graphs] == (["critic", "actor", "log_alpha"] if name == "sac" else ["loss"])
    assert not capture.warnings
    for graph in capture.graphs:
        svg = Path(f"lightning_logs/version_0/checkpoints/graphs/step=0/{graph.name}.svg").read_bytes()
        assert 4 <= len(svg_boxes(svg)) <= 60


TERMS = {
    "vae": [("recon", 1, {"encoder", "decoder"}), ("kl", 0.1, {"encoder"})],
    "registration": [
        ("mismatch", 1, {"encoder", "d_decoder", "a_decoder"}),
        ("deformation", 0.01, {"encoder", "d_decoder"}),
        ("affine_drift", 0.01, {"encoder", "a_decoder"}),
    ],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TERMS)
def test_an_examples_terms_are_those_that_it_sums(name):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    terms = load("lightning_logs").graph().terms
    assert [(term.name, pytest.approx(term.weight), set(term.trains)) for term in terms] == TERMS[name]


@pytest.mark.filterwarnings("ignore")
def test_the_actors_loss_reaches_the_critic_and_does_not_update_it():
    runpy.run_path(str(EXAMPLES / "sac.py"), run_name="__main__")
    capture = load("lightning_logs")
    critic = {parameter.name for parameter in capture.model.parameters if parameter.name.startswith("critic.")}
    assert [set(graph.measured.discarded) for graph in capture.graphs] == [set(), critic, set()]


@pytest.mark.filterwarnings("ignore")
def test_the_broken_example_is_diagnosed():
    runpy.run_path(str(EXAMPLES / "broken.py"), run_name="__main__")
    found = {(finding.code, finding.subjects) for finding in load("lightning_logs").warnings}
    assert found == {("no-gradient", ("encoder",)), ("not-optimized", ("head",)), ("double-activation", ())}


@pytest.mark.parametrize("name", ["plain_loop", "accelerate_loop", "fabric_loop", "transformers_trainer"])
def test_an_example_of_another_loop_runs_and_is_healthy(name):
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert (load("runs").findings, load("runs").graph().leaves > 3) == ((), True)
    assert any(b"autograd/report" in events.read_bytes() for events in Path("runs").rglob("events*"))


@pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")
@needs_shapes
def test_the_late_nan_is_told_as_the_readme_tells_it():
    runpy.run_path(str(EXAMPLES / "late_nan.py"), run_name="__main__")
    (finding,) = load("lightning_logs/version_0/checkpoints/graphs/step=203").warnings
    assert str(finding) in " ".join((EXAMPLES.parent / "README.md").read_text("utf-8").split())


def test_the_parting_is_told_as_the_manual_tells_it(capsys):
    runpy.run_path(str(EXAMPLES / "lost_mask.py"), run_name="__main__")
    told = " ".join(capsys.readouterr().out.splitlines()[-2:]).replace(str(EXAMPLES.parent) + "/", "")
    told = re.sub(r"\(\S*lost_mask.py", "(examples/lost_mask.py", " ".join(told.split()))
    before, after = re.split(r"\d+% \(rms .*?\)", told)  # each version of torch draws other masks
    for page in ("README.md", "docs/guide.md"):
        text = " ".join((EXAMPLES.parent / page).read_text("utf-8").split())
        assert re.search(rf"{re.escape(before)}\d+% \(rms [^)]*\){re.escape(after)}", text)


def test_the_spike_is_told_as_the_guide_tells_it():
    with pytest.warns(
        GraphWarning, match="At step 150 the loss jumped .* has not recovered.* batch.0. was 9.."
    ) as told:
        runpy.run_path(str(EXAMPLES / "spike.py"), run_name="__main__")
    assert sum(one.category is GraphWarning for one in told) == 1
