"""Colours. They are tints of the Okabe-Ito set, and each meaning also has a word or a line style."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..values.text import bytes_text
from .view import Box, View


class Paint(NamedTuple):
    fill: str
    line: str
    legend: str = ""
    text: str = "#1B1F24"
    dashed: bool = False


class Stroke(NamedTuple):
    colour: str
    style: str  # in DOT
    legend: str


def _stroke(colour: str, style: str, legend: str) -> Stroke:
    return Stroke(colour, f'color="{colour}" {style}', legend)


MUTED = "#555E68"
TAG = "#00705A"
_NO_GRADIENT, _STOP = "arrowhead=vee", "arrowhead=teenormal arrowsize=0.9"
GRADLESS_EDGES = {
    "gradless": _stroke("#7B848E", f"style=dashed {_NO_GRADIENT}", "– – no gradient"),
    "gradless-indirect": _stroke(
        "#7B848E", f"style=dotted penwidth=1.5 {_NO_GRADIENT}", "···· no gradient, via other ops"
    ),
    "stopped": _stroke("#39424C", f"style=dashed {_STOP}", "– –| gradient stopped"),
    "stopped-indirect": _stroke("#39424C", f"style=dotted penwidth=1.5 {_STOP}", "····| stopped, via other ops"),
}
ROLES = {
    "trained": Paint("#D3E8F7", "#0072B2", "trained"),
    "op": Paint("#FFFFFF", "#7B848E", "no parameters"),
    "untrained": Paint("#E6E6E6", "#8F8F8F", "gets no gradient", MUTED, dashed=True),
    "discarded": Paint("#EEF5FA", "#0072B2", "reached, not updated", dashed=True),
    "term": Paint("#EDE4F7", "#6B4C9A", "term of the loss"),
    "hidden": Paint("#FBF6C4", "#8C8000", "ops hidden"),
    "output": Paint("#C6EBDD", "#007A59", "output"),
    "input": Paint("#FFFFFF", "#7B848E", dashed=True),
}
MARKS = {
    "warning": Paint("#FCE0CC", "#C24E00", "! finding"),
    "added": Paint("#C2E2F7", "#0072B2", "+ added"),
    "removed": Paint("#FCE0CC", "#C24E00", "− removed", dashed=True),
    "changed": Paint("#FBF3B0", "#8C7400", "~ changed"),
}
UNCHANGED = Paint("#F6F7F8", "#AAB1B8", "unchanged", MUTED)
_RAMP = ["#FFFFCC", "#C7E9B4", "#7FCDBB", "#41B6C4", "#225EA8"]  # ColorBrewer's YlGnBu: light to dark


def term_paint(frame: Box) -> Paint:
    """An open term's frame looks as its box would."""
    return ROLES["untrained" if frame.labels.untrained else "term"]


class Painter:
    """Paints a view's boxes by their kind, their gradient or their saved memory."""

    def __init__(self, view: View, color: str) -> None:
        self._color = color
        self._text: Callable[[float], str] = (lambda v: bytes_text(round(v))) if color == "memory" else "{:.1e}".format
        values = [value for value in map(self._value, view.boxes) if value and math.isfinite(value)]
        self._high = math.log10(max(values, default=1))
        # At least one decade for each shade of gradient, so that an even model looks even.
        self._span = max(self._high - math.log10(min(values, default=1)), 4 if color == "gradient" else 1)
        self._scaled = bool(values)

    def _value(self, box: Box) -> float | None:
        if self._color == "memory":
            return box.labels.memory or None
        if self._color != "gradient":
            return None
        return box.labels.passed_back if box.labels.gradient is None else box.labels.gradient

    def _shade(self, step: int) -> Paint:
        value = 10 ** (self._high - self._span * (1 - step / (len(_RAMP) - 1)))
        return Paint(_RAMP[step], MUTED, self._text(value), "#FFFFFF" if step == len(_RAMP) - 1 else "#1B1F24")

    def note(self, box: Box) -> str:
        """The number behind a box's shade."""
        value = self._value(box)
        if value is None:
            return ""
        if self._color == "memory":
            return f"saves {box.labels.memory_text}"
        return f"{'passes back' if box.labels.gradient is None else 'gradient'} {box.labels.gradient_text(self._text)}"

    def paint(self, box: Box) -> Paint:
        marks, value = box.labels.marks, self._value(box)
        if value is not None and math.isfinite(value):
            level = 1 - (self._high - math.log10(value)) / self._span if value else 0
            return self._shade(round(level * (len(_RAMP) - 1)))._replace(dashed=box.labels.discarded)
        if marks:
            return MARKS[marks[0].kind if len({mark.kind for mark in marks}) == 1 else "changed"]
        if box.part.tree.outline.marks.quiet:
            return UNCHANGED
        if self._color != "kind" and box.role not in ("untrained", "discarded", "output"):
            return ROLES["op"]._replace(legend="not measured" if box.labels.parameters else "")
        return ROLES[box.role]

    def legend(self, view: View) -> list[Paint]:
        used = set(map(self.paint, view.boxes))
        used.update(term_paint(frame) for frame in view.frames if frame.part.term)
        ramp = [self._shade(step) for step in range(len(_RAMP))] if self._scaled else []
        return ramp + [
            paint for paint in (*ROLES.values(), *MARKS.values(), UNCHANGED) if paint in used and paint.legend
        ]
