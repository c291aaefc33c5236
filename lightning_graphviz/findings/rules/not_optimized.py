"""`not-optimized`: parameters get a gradient, and nothing updates them."""

from collections.abc import Iterator

from ...values import paths
from ...values.graph import Capture
from ...values.measurements import Observed
from ..parameters import unoptimized
from ..rule import Confirmation, Needs, Rule, Suspicion
from ..wording import Modules


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    names = unoptimized(capture, observed).rest.difference(observed.parameters.moved, observed.parameters.copies)
    if subjects := Modules(capture.model).holding(names):
        yield Suspicion(
            subjects,
            f"{paths.summary(subjects)} gets a gradient but is in no optimizer, so it never changes. "
            "Give its parameters to an optimizer, or freeze it with requires_grad_(False).",
        )


RULE = Rule("not-optimized", _find, Needs.TRAINING, Confirmation.NO_DISPROOF)
