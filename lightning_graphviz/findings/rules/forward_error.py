"""`forward-error`: the forward pass raised, and where."""

from collections.abc import Iterator

from ...values.graph import Capture
from ...values.measurements import Observed
from ...values.text import listing, shape_text
from ..rule import Confirmation, Needs, Rule, Spot, Suspicion
from ..wording import module_of, op_text


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    if failure := observed.forward.error:
        graph = capture.graphs[0]
        shapes = [shape_text(shape) for shape in failure.shapes]
        listed = ", ".join(shapes) if len(shapes) <= 6 else listing(shapes, 6)
        inputs = f", on {'an input' if len(shapes) == 1 else 'inputs'} of shape {listed}" if shapes else ""
        message = (
            f"At step {capture.step} the forward pass raised {failure.error} at {op_text(graph, failure.node)}{inputs}."
        )
        node = graph.nodes[failure.node]
        details = tuple(filter(None, [f"{node.name} of {listed}" if shapes else node.name, node.source]))
        yield Suspicion(module_of(graph, failure.node), message, [Spot(graph.name, failure.node)], details=details)


RULE = Rule("forward-error", _find, Needs.TRAINING, Confirmation.PROOF, explains_nan=True)
