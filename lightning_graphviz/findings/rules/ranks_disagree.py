"""`ranks-disagree`: weights that DDP should keep equal are not."""

from collections.abc import Iterator

from ...values import paths
from ..case import Case
from ..rule import Rule, Suspicion


def _find(case: Case) -> Iterator[Suspicion]:
    for apart in case.observed.episodes_of("apart"):
        subjects, rank = case.holding(apart.names), case.capture.rank
        weights = f"The weights of {paths.summary(subjects)}" if subjects else "The weights"
        message = (
            f"{weights} differ between rank {rank} and rank {apart.cause} from step {apart.step} on, though "
            "DDP should keep them equal. Look for a forward pass that calls the wrapped module and not the DDP, for "
            "a weight that was unfrozen after the wrapping, and for code that changes weights or gradients on each "
            "rank in its own way."
        )
        yield Suspicion(subjects, message, step=apart.step)


RULE = Rule("ranks-disagree", _find)
