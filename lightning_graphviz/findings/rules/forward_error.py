"""`forward-error`: the forward pass raised, and where."""

from collections.abc import Iterator

from ...values.text import listing, shape_text
from ..case import Case, modules_of
from ..rule import Rule, Suspicion


def _find(case: Case) -> Iterator[Suspicion]:
    if failure := case.observed.forward.error:
        op, shapes = case.losses[0].op(failure.node), [shape_text(shape) for shape in failure.shapes]
        listed = ", ".join(shapes) if len(shapes) <= 6 else listing(shapes, 6)
        inputs = f", on {'an input' if len(shapes) == 1 else 'inputs'} of shape {listed}" if shapes else ""
        message = f"At step {case.capture.step} the forward pass raised {failure.error} at {op}{inputs}."
        details = filter(None, [f"{op.node.name} of {listed}" if shapes else op.node.name, op.node.source])
        yield Suspicion(modules_of([op]), message, [op], details=tuple(details))


RULE = Rule("forward-error", _find, explains_nan=True)
