"""The few facts about a capture that a list of runs needs, so that it need not read the record."""

import msgspec

from ..values.graph import Capture


class Header(msgspec.Struct, frozen=True):
    fingerprint: str
    step: int
    losses: tuple[str, ...]
    warnings: int
    whole: bool = True  # False if it may lack a part of its batch, so that its graph says nothing of a change
    run: str = ""  # its run's identity


def header_of(capture: Capture) -> Header:
    losses = tuple(graph.name for graph in capture.graphs)
    is_partial = capture.observed is not None and (capture.observed.alarm or capture.observed.cut_short)
    return Header(capture.fingerprint, capture.step, losses, len(capture.warnings), not is_partial, capture.run)
