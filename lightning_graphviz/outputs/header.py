"""The few facts about a capture that a list of runs needs, so that it need not read the record."""

import msgspec

from ..values.graph import Capture


class Header(msgspec.Struct, frozen=True):
    fingerprint: str
    step: int
    losses: tuple[str, ...]
    warnings: int


def header_of(capture: Capture) -> Header:
    losses = tuple(graph.name for graph in capture.graphs)
    return Header(capture.fingerprint, capture.step, losses, len(capture.warnings))
