from lightning_graphviz import Graph
from lightning_graphviz.picture.marks import Marks
from lightning_graphviz.picture.prepare import focus
from lightning_graphviz.values.measurements import Gradient, Measured
from lightning_graphviz.values.nodes import Call, Node


def test_one_modules_part_renumbers_the_flow_and_drops_what_else_goes_by_node():
    nodes = (
        Node("leaf"),
        Node("op", "SinBackward0", (0,)),
        Node("op", "ExpBackward0", (1,), call=1),
        Node("output", inputs=(2,)),
    )
    gradients = (Gradient("head.weight", 1.0),)
    measured = Measured(gradients, flow=((), (1.0,), (2.0,), (3.0,)), optimized_leaves=(0,))
    part, _ = focus(Graph(nodes, calls=(Call(), Call("head")), measured=measured), Marks(), "head")
    part.lint()
    assert part.measured == Measured(gradients, flow=((), (2.0,), ()))
