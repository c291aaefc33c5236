"""`not-optimized`: parameters get a gradient, and nothing updates them."""

from collections.abc import Iterator

from ...values import paths
from ..case import Case
from ..rule import Confirmation, Rule, Suspicion


def _find(case: Case) -> Iterator[Suspicion]:
    columns = case.observed.parameters
    if subjects := case.holding(case.unoptimized.rest.difference(columns.moved, columns.copies)):
        yield Suspicion(
            subjects,
            f"{paths.summary(subjects)} gets a gradient but is in no optimizer, so it never changes. "
            "Give its parameters to an optimizer, or freeze it with requires_grad_(False).",
        )


RULE = Rule("not-optimized", _find, confirmed_by=Confirmation.NO_DISPROOF)
