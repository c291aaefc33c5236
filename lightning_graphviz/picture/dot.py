"""A view as DOT. The colours are tints of the Okabe-Ito set, and each meaning also has a word or a line style."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ..values.text import bytes_text, clip
from . import wording
from .labels import joined
from .marks import ROUNDING
from .parts import Part
from .quoting import markup, tooltip
from .svg import TITLE_MARKER
from .view import Box, View
from .wording import wrap

MUTED = "#555E68"
TAG = "#00705A"

RAMP = ["#FFFFCC", "#C7E9B4", "#7FCDBB", "#41B6C4", "#225EA8"]  # ColorBrewer's YlGnBu: light to dark

_FONT = 'fontname="Roboto,Helvetica,Arial,sans-serif"'
_LINE = 34  # characters of a box's heading
_LONGEST_WORD = 44
_LETTER_WIDTH = 0.56  # of the font's size, on average
_CARD_WIDTH = 250  # points: TensorBoard enlarges an image that is narrower than its card
_MOST_MARKS = 2  # more would crowd a box
_REGION_FILL, _REGION_LINE = "#FFFBEA", "#C9A227"  # of the frame around compiled or checkpointed code
_SIGNS = {"warning": "!", "added": "+", "removed": "−", "changed": "~", "parted": "≠"}

_COLOURED_BY = {
    "gradient": ", coloured by gradient: RMS in parameters, else mean |value| passed back",
    "memory": ", coloured by memory saved for backward",
}


class Paint(NamedTuple):
    fill: str
    line: str
    legend: str = ""
    text: str = "#1B1F24"
    dashed: bool = False


class Stroke(NamedTuple):
    style: str = ""  # in DOT
    colour: str = ""  # if not the usual
    legend: str = ""


ROLES = {
    "trained": Paint("#D3E8F7", "#0072B2", "trained"),
    "partly": Paint("#EEF5FA", "#0072B2", "partly trained"),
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
    "parted": Paint("#FFD1E6", "#B5125F", "≠ the runs part"),
}
UNCHANGED = Paint("#F6F7F8", "#AAB1B8", "unchanged", MUTED)
_NOT_COMPARED = UNCHANGED._replace(legend="not measured")
DISTANCES_TITLE = "outputs of the first step"
DISTANCES = {  # each for the outputs that differ by less. The scale is fixed, so that rounding never looks alarming
    ROUNDING: Paint("#E2F4EA", "#5E9E80", "agree"),
    0.01: Paint("#EFEDF5", "#6A51A3", "differ by under 1%"),
    0.1: Paint("#D4D0EA", "#6A51A3", "under 10%"),
    0.5: Paint("#ADA6D6", "#6A51A3", "under 50%"),
    math.inf: Paint("#6A51A3", "#3F2A73", "more", "#FFFFFF"),
}
_DOTS, _STOP = "style=dotted penwidth=1.5", "arrowhead=teenormal arrowsize=0.9"
_EDGES = {
    "flow": Stroke(),
    "view": Stroke("style=dotted"),
    "value": Stroke("style=dashed arrowhead=empty"),
    "carried": Stroke("style=dashed", "#B0578A", "– – to the next turn"),
    "shared": Stroke("style=dotted arrowhead=none penwidth=1.4", "#0072B2", "···· shared parameter"),
    "gradless": Stroke("style=dashed arrowhead=vee", "#7B848E", "– – no gradient"),
    "gradless-indirect": Stroke(f"{_DOTS} arrowhead=vee", "#7B848E", "···· no gradient, via other ops"),
    "stopped": Stroke(f"style=dashed {_STOP}", "#39424C", "– –| gradient stopped"),
    "stopped-indirect": Stroke(f"{_DOTS} {_STOP}", "#39424C", "····| stopped, via other ops"),
    "added": Stroke("penwidth=2.2", MARKS["added"].line, "—— edge added"),
    "removed": Stroke("penwidth=2.2 style=dashed", MARKS["removed"].line, "– – edge removed"),
}


def term_paint(frame: Box) -> Paint:
    """An open term's frame looks as its box would."""
    return ROLES["untrained" if frame.labels.untrained else "term"]


class Painter:
    """Paints a view's boxes by their kind, their gradient, their saved memory, or how far two runs differ."""

    def __init__(self, view: View, color: str) -> None:
        self._color = color
        values = [value for value in map(self._value, view.boxes) if value and math.isfinite(value)]
        self._high = math.log10(max(values, default=1))
        # At least one decade for each shade of gradient, so that an even model looks even.
        self._span = max(self._high - math.log10(min(values, default=1)), 4 if color == "gradient" else 1)
        self._scaled = bool(values)

    def _text(self, value: float) -> str:
        return bytes_text(round(value)) if self._color == "memory" else f"{value:.1e}"

    def _value(self, box: Box) -> float | None:
        if self._color == "memory":
            return box.labels.memory or None
        if self._color != "gradient":
            return None
        return box.labels.passed_back if box.labels.gradient is None else box.labels.gradient

    def _shade(self, step: int) -> Paint:
        value = 10 ** (self._high - self._span * (1 - step / (len(RAMP) - 1)))
        return Paint(RAMP[step], MUTED, self._text(value), "#FFFFFF" if step == len(RAMP) - 1 else "#1B1F24")

    def note(self, box: Box) -> str:
        """The number behind a box's shade."""
        value = self._value(box)
        if value is None:
            return box.labels.distance_text
        if self._color == "memory":
            return f"saves {box.labels.memory_text}"
        return f"{'passes back' if box.labels.gradient is None else 'gradient'} {box.labels.gradient_text(self._text)}"

    def paint(self, box: Box) -> Paint:
        marks, value = box.labels.marks, self._value(box)
        if value is not None and math.isfinite(value):
            level = 1 - (self._high - math.log10(value)) / self._span if value else 0
            return self._shade(round(level * (len(RAMP) - 1)))._replace(dashed=box.labels.discarded)
        if marks:
            return MARKS[marks[0].kind if len({mark.kind for mark in marks}) == 1 else "changed"]
        if distances := box.labels.distances:
            return next((paint for limit, paint in DISTANCES.items() if max(distances) < limit), DISTANCES[math.inf])
        if box.part.tree.outline.marks.quiet:
            return _NOT_COMPARED if box.part.tree.outline.marks.distances else UNCHANGED
        if self._color != "kind" and box.role not in ("untrained", "discarded", "output"):
            return ROLES["op"]._replace(legend="not measured" if box.labels.parameters else "")
        return ROLES[box.role]

    def legend(self, view: View) -> list[Paint]:
        used = set(map(self.paint, view.boxes))
        used.update(term_paint(frame) for frame in view.frames if frame.part.term)
        ramp = [self._shade(step) for step in range(len(RAMP))] if self._scaled else []
        paints = (*ROLES.values(), *MARKS.values(), UNCHANGED, _NOT_COMPARED)
        return ramp + [paint for paint in paints if paint in used and paint.legend]


def _text(text: str, size: float, colour: str, *, bold: bool = False) -> str:
    inner = f"<B>{markup(text)}</B>" if bold else markup(text)
    return f'<FONT POINT-SIZE="{size}" COLOR="{colour}">{inner}</FONT>'


def _table(rows: list[str], align: str = "CENTER", padding: int = 0) -> str:
    cells = "".join(f'<TR><TD ALIGN="{align}">{row}</TD></TR>' for row in rows)
    return f'<TABLE BORDER="0" CELLSPACING="{padding}" CELLPADDING="0">{cells}</TABLE>'


def _heading_lines(box: Box) -> list[str]:
    name, kind = box.labels.title
    if len(joined(name, kind)) <= _LINE:
        return [joined(name, kind)]
    return [*wrap(name, _LINE, _LONGEST_WORD), *wrap(kind, _LINE, _LONGEST_WORD)]


def _overview_lines(box: Box) -> tuple[list[str], list[str]]:
    """Its heading, and the lines below."""
    labels = box.labels
    if term := box.part.term:  # narrow, as terms stand side by side
        weight = "" if term.weight is None else wording.weight_text(term)
        return [clip(term.name, 16)], [weight, labels.untrained.partition(":")[0]]
    name, kind = labels.title
    is_list_of_names = box.part.kind == "span" and any(item.path for item in box.part.body)
    if not name and not is_list_of_names:
        name = labels.contents
    hiding = "ops hidden" if labels.hiding else labels.region_note
    return wrap(kind, 26, _LINE), [*wrap(name, 26, _LINE), labels.untrained or labels.trains_only, hiding]


def _spacer(width: float) -> str:
    return f'<TD WIDTH="{width:.0f}"></TD>'


def _frame_lines(box: Box) -> list[str]:
    """Short lines, as Graphviz lets edges cross a long one."""
    labels = box.labels
    name, kind = labels.title
    if term := box.part.term:
        return [kind, wording.weight_text(term), wording.value_text(term), *wording.effect_lines(term)]
    if box.part.period:
        return [kind, name if len(name) <= _LINE else "", labels.size, labels.constants.note]
    return [name, kind]


class _DotWriter:
    """`overview` is for TensorBoard's small card: narrow boxes, larger text, no legend."""

    def __init__(self, view: View, color: str, overview: bool, room: Mapping[str, float], tooltips: bool) -> None:
        self._room, self._tooltips = room, tooltips
        self.view, self.overview, self.painter = view, overview, Painter(view, color)
        self.subtitle = view.subtitle + _COLOURED_BY.get(color, "")

    def _tooltip(self, box: Box) -> str:
        if not self._tooltips:
            return '" "'  # without any, a browser would show the part's id
        heading = joined(*(clip(words, 200) for words in box.labels.title))
        return tooltip("\n".join([heading, *(f"{name}: {clip(value, 500)}" for name, value, _ in box.labels.details)]))

    def _box_rows(self, box: Box, paint: Paint) -> list[str]:
        labels, note = box.labels, self.painter.note(box)
        if self.overview:
            size, (heading, lines) = 12, _overview_lines(box)
        else:
            size, heading = 10, _heading_lines(box)
            lines = wrap(labels.contents, _LONGEST_WORD, _LONGEST_WORD)
            lines += [clip(line, 60) for line in (*labels.figures, labels.hiding or labels.region_note, note)]
        rows = [_text(line, size + 1, paint.text, bold=True) for line in heading]

        def add(text: str, colour: str, *, bold: bool = False) -> None:
            is_dark = paint.text == "#FFFFFF"  # no other colour can be read on it
            rows.append(_text(text, size, paint.text if is_dark else colour, bold=bold))

        for line in filter(None, lines):
            add(line, paint.text if note else MUTED)
        for tag in box.takes:
            add(clip(f"from {tag}", 60), TAG)
        if box.tag:
            add(clip(f"tagged below as {box.tag}", 60), TAG)
        for mark in labels.marks[:_MOST_MARKS]:
            colour = MARKS[mark.kind].line
            add(clip(f"{_SIGNS[mark.kind]} {mark.text}", 40 if self.overview else 64), colour, bold=True)
            if not self.overview:
                for line in mark.details:
                    add(clip(line, 64), colour)
        if len(labels.marks) > _MOST_MARKS:
            add(f"and {len(labels.marks) - _MOST_MARKS:,} more", MUTED)
        return rows

    def box(self, box: Box) -> str:
        paint, marks = self.painter.paint(box), box.labels.marks
        rows = self._box_rows(box, paint)
        line = MARKS["warning"].line if marks and marks[0].kind == "warning" else paint.line
        return (
            f'"{box.part.id}" [id="{box.part.id}" label=<{_table(rows)}> tooltip={self._tooltip(box)} '
            f'fillcolor="{paint.fill}" color="{line}" penwidth={2.2 if marks else 1} '
            f'style="rounded,filled{",dashed" if paint.dashed else ""}"]'
        )

    def _frame_label(self, box: Box) -> str:
        """The title, and beside it the room that lets `Svg.place_titles` move it out of the way of an edge."""
        first, *rest = list(filter(None, [*_frame_lines(box), box.labels.region_note])) or ["model"]
        size = 12 if self.overview else 11
        heading = wrap(first, 26, _LONGEST_WORD)
        small = [] if self.overview else [line for text in rest for line in wrap(text, _LINE, _LONGEST_WORD)]
        rows = [_text(line, size, "#39424C", bold=True) for line in heading] + [_text(line, 9, MUTED) for line in small]
        title = _table(rows, "LEFT").replace("<TABLE", f'<TABLE BGCOLOR="{TITLE_MARKER}"', 1)
        width = _LETTER_WIDTH * max([size * len(line) for line in heading] + [9 * len(line) for line in small])
        room = self._room.get(box.part.id, width + 10 if self._is_entered(box) else 0)
        return f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0"><TR><TD>{title}</TD>{_spacer(room)}</TR></TABLE>'

    def _is_entered(self, frame: Box) -> bool:
        inside = frame.part.id + "-"
        drawn = (edge for edge in self.view.edges if edge.kind != "tagged")
        return any(edge.target.startswith(inside) and not edge.source.startswith(inside) for edge in drawn)

    def frame(self, box: Box, level: int) -> str:
        part, label = box.part, self._frame_label(box)
        fill, line = ("#F4F6F8", "#FFFFFF")[level % 2], "#C3CAD1"
        if box.labels.region:
            fill, line = _REGION_FILL, _REGION_LINE
        if part.period:
            line = "#B0578A"
        if part.term:
            paint = term_paint(box)
            fill, line = paint.fill, paint.line
        return (
            f'subgraph "cluster_{part.id}" {{ id="{part.id}" label=<{label}> tooltip={self._tooltip(box)} '
            f'labeljust=l labelloc={"b" if part.term else "t"} margin=9 style="rounded,filled" fillcolor="{fill}" '
            f'color="{line}" penwidth={1.6 if part.period else 1}'
        )

    def header(self) -> str:
        subtitle = self.subtitle.split("\n")
        origins = subtitle[1:][-2:]  # a diff names its two sides last
        if self.overview:
            title = _text(clip(self.view.title, 36), 13, "#1B1F24", bold=True)
            width = f'<TABLE BORDER="0" CELLPADDING="0"><TR>{_spacer(_CARD_WIDTH)}</TR></TABLE>'
            return _table([title, *(_text(clip(line, 48), 11, MUTED) for line in origins), width], padding=1)
        rows = [_text(clip(self.view.title, 70), 15, "#1B1F24", bold=True)]
        rows += [_text(line, 10, MUTED) for line in subtitle]
        kinds = {edge.kind for edge in self.view.edges}
        strokes = [stroke for kind, stroke in _EDGES.items() if kind in kinds and stroke.legend]
        keys = [_swatch(paint) for paint in self.painter.legend(self.view)]
        lines = [f"<TD>{_text(stroke.legend, 9, stroke.colour)}</TD>" for stroke in strokes]
        legend = [keys, lines] if len(keys + lines) > 5 else [keys + lines]
        if any(box.labels.distances for box in self.view.boxes):
            legend.append([f"<TD>{_text(DISTANCES_TITLE, 9, MUTED)}</TD>", *map(_swatch, DISTANCES.values())])
        for cells in filter(None, legend):
            rows.append(f'<TABLE BORDER="0" CELLSPACING="4" CELLPADDING="2"><TR>{"".join(cells)}</TR></TABLE>')
        return _table(rows, padding=2)


def _swatch(paint: Paint) -> str:
    colours = f'COLOR="{paint.line}" BGCOLOR="{paint.fill}"'
    return f'<TD BORDER="1" CELLPADDING="3" {colours}>{_text(paint.legend, 9, paint.text)}</TD>'


def _nested_boxes(writer: _DotWriter, frames: list[Box]) -> Iterator[str]:
    """Each box, inside the clusters of its frames. A part's id is its path from the root."""
    around: list[str] = []
    for box in sorted(writer.view.boxes + frames, key=lambda box: [int(step) for step in box.part.id.split("-")[1:]]):
        while around and not box.part.id.startswith(around[-1]):
            around.pop()
            yield "}"
        if box in frames:
            yield writer.frame(box, len(around))
            around.append(box.part.id + "-")
        else:
            yield writer.box(box)
    yield from ["}"] * len(around)


def _arrows(view: View) -> Iterator[str]:
    order = {box.part.id: position for position, box in enumerate(view.boxes)}
    yield from (f'"{upper}" -> "{lower}" [style=invis]' for upper, lower in view.stacked)
    for source, target, kind in (edge for edge in view.edges if edge.kind != "tagged"):
        stroke = _EDGES[kind]
        style = f'id="{source}_{target}_{kind}" {stroke.style}' + (f' color="{stroke.colour}"' if stroke.colour else "")
        if kind == "carried" and order[source] > order[target]:  # laid out forwards, drawn backwards
            source, target, style = target, source, f"{style} dir=back weight=0"
        yield f'"{source}" -> "{target}" [{style}]'


def to_dot(
    view: View,
    color: str = "kind",
    *,
    overview: bool = False,
    framed: Collection[Part] = (),
    room: Mapping[str, float] | None = None,
    tooltips: bool = True,
) -> str:
    """An open span has no frame, as it is no part of the model, unless it is in `framed`.

    `room` has, by id, the points to leave free beside a frame's title.
    """
    writer = _DotWriter(view, color, overview, room or {}, tooltips)
    lines = [
        'digraph "autograd" {',
        "newrank=true",  # or each frame is ranked apart, and edges between frames may point up
        f'graph [{_FONT} label=<{writer.header()}> labelloc=t tooltip=" " pad=0.15 nodesep=0.22 ranksep=0.26]',
        f'node [{_FONT} shape=box height=0.3 width=0.9 margin="0.18,0.06"]',
        'edge [color="#6A737D" arrowsize=0.6 tooltip=" "]',
    ]
    frames = [frame for frame in view.frames if frame.part.kind != "span" or frame.part in framed]
    return "\n".join([*lines, *_nested_boxes(writer, frames), *_arrows(view), "}\n"])
