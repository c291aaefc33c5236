import pytest

from lightning_graphviz.values.nodes import Node
from lightning_graphviz.values.opaque import Opaque, opaque


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (Node("op", "CompiledFunctionBackward"), Opaque.COMPILED),
        (Node("op", "CheckpointFunctionBackward", hides=("block",)), Opaque.CHECKPOINTED),
        (Node("op", "torch::jit::(anonymous namespace)::DifferentiableGraphBackward"), Opaque.FUSED),
        (Node("op", "ReversibleBackward", hides=("block",)), Opaque.CUSTOM),
        (Node("op", "CubeBackward"), None),
        (Node("parameter", "CompiledFunction"), None),
    ],
)
def test_which_nodes_are_opaque(node, expected):
    assert opaque(node) is expected


def test_a_label_says_how_much_of_the_box_is_hidden():
    assert Opaque.COMPILED.label() == "compiled: its ops are hidden"
    assert Opaque.CUSTOM.label(whole_box=False) == "some ops are hidden"
