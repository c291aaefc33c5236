"""A view as DOT."""

from collections.abc import Collection, Iterator, Mapping

from ..values.text import clip
from . import term_labels
from .labels import joined
from .palette import GRADLESS_EDGES, MARKS, MUTED, TAG, Paint, Painter, term_paint
from .parts import Part
from .quoting import markup, tooltip
from .titles import MARKER
from .view import Box, View
from .wrapping import wrap

_FONT = 'fontname="Roboto,Helvetica,Arial,sans-serif"'
_LINE = 34  # characters of a box's heading
_LONGEST_WORD = 44
_LETTER_WIDTH = 0.56  # of the font's size, on average
_CARD_WIDTH = 250  # points: TensorBoard enlarges an image that is narrower than its card
_MOST_MARKS = 2  # more would crowd a box
_REGION_FILL, _REGION_LINE = "#FFFBEA", "#C9A227"  # of the frame around compiled or checkpointed code
_SIGNS = {"warning": "!", "added": "+", "removed": "−", "changed": "~"}
_EDGES = {
    "flow": "",
    "view": "style=dotted",
    "value": "style=dashed arrowhead=empty",
    "carried": 'style=dashed color="#B0578A"',
    "shared": 'style=dotted color="#0072B2" arrowhead=none penwidth=1.4',
    **{kind: edge.style for kind, edge in GRADLESS_EDGES.items()},
    "added": f'color="{MARKS["added"].line}" penwidth=2.2',
    "removed": f'color="{MARKS["removed"].line}" penwidth=2.2 style=dashed',
}
_COLOURED_BY = {
    "gradient": ", coloured by gradient: RMS in parameters, else mean |value| passed back",
    "memory": ", coloured by memory saved for backward",
}
_EDGE_LEGEND = {"carried": ("#B0578A", "– – to the next turn"), "shared": ("#0072B2", "···· shared parameter")}
_EDGE_LEGEND |= {kind: (edge.colour, edge.legend) for kind, edge in GRADLESS_EDGES.items()}


def _text(text: str, size: float, colour: str, *, bold: bool = False) -> str:
    inner = f"<B>{markup(text)}</B>" if bold else markup(text)
    return f'<FONT POINT-SIZE="{size}" COLOR="{colour}">{inner}</FONT>'


def _table(rows: list[str], align: str = "CENTER", padding: int = 0) -> str:
    cells = "".join(f'<TR><TD ALIGN="{align}">{row}</TD></TR>' for row in rows)
    return f'<TABLE BORDER="0" CELLSPACING="{padding}" CELLPADDING="0">{cells}</TABLE>'


def _heading(box: Box, most: int) -> str:
    name, kind = box.labels.title
    return joined(clip(name, most), clip(kind, most))


def _heading_lines(box: Box) -> list[str]:
    name, kind = box.labels.title
    if len(joined(name, kind)) <= _LINE:
        return [joined(name, kind)]
    return [*wrap(name, _LINE, _LONGEST_WORD), *wrap(kind, _LINE, _LONGEST_WORD)]


def _spacer(width: float) -> str:
    return f'<TD WIDTH="{width:.0f}"></TD>'


def _details(box: Box) -> str:
    lines = [_heading(box, 200), *(f"{name}: {clip(value, 500)}" for name, value, _ in box.labels.details)]
    return tooltip("\n".join(lines))


def _frame_lines(box: Box) -> list[str]:
    """Short lines, as Graphviz lets edges cross a long one."""
    labels = box.labels
    name, kind = labels.title
    if term := box.part.term:
        return [kind, term_labels.weight_text(term), term_labels.value_text(term), *term_labels.effect_lines(term)]
    return (
        [kind, name if len(name) <= _LINE else "", labels.size, labels.constants.note]
        if box.part.period
        else [name, kind]
    )


class _Writer:
    """`overview` is for TensorBoard's small card: narrow boxes, larger text, no legend."""

    def __init__(self, view: View, color: str, overview: bool, room: Mapping[str, float], tooltips: bool) -> None:
        self._room, self._tooltips = room, tooltips
        self.view, self.overview, self.painter = view, overview, Painter(view, color)
        self.subtitle = view.subtitle + _COLOURED_BY.get(color, "")

    def _tooltip(self, box: Box) -> str:
        return _details(box) if self._tooltips else '" "'  # without any, a browser would show the part's id

    def _box_rows(self, box: Box, paint: Paint) -> list[str]:
        labels, note = box.labels, self.painter.note(box)
        if self.overview and (term := box.part.term):  # narrow, as terms stand side by side
            rows = [_text(clip(term.name, 16), 13, paint.text, bold=True)]
            lines = [
                term_labels.weight_text(term) if term.weight is not None else "",
                labels.untrained.partition(":")[0],
            ]
        elif self.overview:
            rows = [_text(line, 13, paint.text, bold=True) for line in wrap(labels.title.kind, 26, _LINE)]
            is_list_of_names = box.part.kind == "span" and any(item.path for item in box.part.body)
            names = wrap(labels.title.name or ("" if is_list_of_names else labels.contents), 26, _LINE)
            lines = [*names, labels.untrained, "ops hidden" if labels.hiding else labels.region_note]
        else:
            rows = [_text(line, 11, paint.text, bold=True) for line in _heading_lines(box)]
            contents = wrap(labels.contents, _LONGEST_WORD, _LONGEST_WORD)
            lines = [
                *contents,
                *(clip(line, 60) for line in (*labels.figures, labels.hiding or labels.region_note, note)),
            ]
        size = 12 if self.overview else 10
        is_dark = paint.text == "#FFFFFF"
        rows += [_text(line, size, paint.text if is_dark or note else MUTED) for line in filter(None, lines)]
        tags = [*(f"from {tag}" for tag in box.takes), *([f"tagged below as {box.tag}"] if box.tag else [])]
        rows += [_text(clip(tag, 60), size, paint.text if is_dark else TAG) for tag in tags]
        marks = box.labels.marks
        for mark in marks[:_MOST_MARKS]:
            colour = paint.text if is_dark else MARKS[mark.kind].line
            rows.append(
                _text(clip(f"{_SIGNS[mark.kind]} {mark.text}", 40 if self.overview else 64), size, colour, bold=True)
            )
            rows += [_text(clip(line, 64), size, colour) for line in mark.details if not self.overview]
        if len(marks) > _MOST_MARKS:
            rows.append(_text(f"and {len(marks) - _MOST_MARKS:,} more", size, paint.text if is_dark else MUTED))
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
        """The title, and beside it the room that lets `titles.py` move it out of the way of an edge."""
        first, *rest = list(filter(None, [*_frame_lines(box), box.labels.region_note])) or ["model"]
        size = 12 if self.overview else 11
        heading = wrap(first, 26, _LONGEST_WORD)
        small = [] if self.overview else [line for text in rest for line in wrap(text, _LINE, _LONGEST_WORD)]
        rows = [_text(line, size, "#39424C", bold=True) for line in heading] + [_text(line, 9, MUTED) for line in small]
        title = _table(rows, "LEFT").replace("<TABLE", f'<TABLE BGCOLOR="{MARKER}"', 1)
        width = _LETTER_WIDTH * max([size * len(line) for line in heading] + [9 * len(line) for line in small])
        room = self._room.get(box.part.id, width + 10 if self._is_entered(box) else 0)
        return f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0"><TR><TD>{title}</TD>{_spacer(room)}</TR></TABLE>'

    def _is_entered(self, frame: Box) -> bool:
        inside = frame.part.id + "-"
        drawn = (edge for edge in self.view.edges if edge.kind != "tagged")
        return any(edge.target.startswith(inside) and not edge.source.startswith(inside) for edge in drawn)

    def frame(self, box: Box, level: int) -> str:
        part, label = box.part, self._frame_label(box)
        fill, line = "#FFFFFF" if level % 2 else "#F4F6F8", "#B0578A" if part.period else "#C3CAD1"
        if box.labels.region:
            fill, line = _REGION_FILL, line if part.period else _REGION_LINE
        if part.term:
            paint = term_paint(box)
            fill, line = paint.fill, paint.line
        return (
            f'subgraph "cluster_{part.id}" {{ id="{part.id}" label=<{label}> tooltip={self._tooltip(box)} '
            f'labeljust=l labelloc={"b" if part.term else "t"} margin=9 style="rounded,filled" fillcolor="{fill}" '
            f'color="{line}" penwidth={1.6 if part.period else 1}'
        )

    def header(self) -> str:
        summary, *origins = self.subtitle.split("\n")  # a diff names its two sides
        if self.overview:
            title = _text(clip(self.view.title, 36), 13, "#1B1F24", bold=True)
            width = f'<TABLE BORDER="0" CELLPADDING="0"><TR>{_spacer(_CARD_WIDTH)}</TR></TABLE>'
            return _table([title, *(_text(clip(line, 48), 11, MUTED) for line in origins), width], padding=1)
        rows = [_text(clip(self.view.title, 70), 15, "#1B1F24", bold=True)]
        rows += [_text(line, 10, MUTED) for line in (summary, *origins)]
        kinds = {edge.kind for edge in self.view.edges}
        keys = [_swatch(paint) for paint in self.painter.legend(self.view)]
        lines = [f"<TD>{_text(text, 9, colour)}</TD>" for k, (colour, text) in _EDGE_LEGEND.items() if k in kinds]
        for cells in filter(None, [keys, lines] if len(keys + lines) > 5 else [keys + lines]):
            rows.append(f'<TABLE BORDER="0" CELLSPACING="4" CELLPADDING="2"><TR>{"".join(cells)}</TR></TABLE>')
        return _table(rows, padding=2)


def _swatch(paint: Paint) -> str:
    colours = f'COLOR="{paint.line}" BGCOLOR="{paint.fill}"'
    return f'<TD BORDER="1" CELLPADDING="3" {colours}>{_text(paint.legend, 9, paint.text)}</TD>'


def _nested_boxes(writer: _Writer, frames: list[Box]) -> Iterator[str]:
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
        style = f'id="{source}_{target}_{kind}" {_EDGES[kind]}'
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
    writer = _Writer(view, color, overview, room or {}, tooltips)
    lines = [
        'digraph "autograd" {',
        "newrank=true",  # or each frame is ranked apart, and edges between frames may point up
        f'graph [{_FONT} label=<{writer.header()}> labelloc=t tooltip=" " pad=0.15 nodesep=0.22 ranksep=0.26]',
        f'node [{_FONT} shape=box height=0.3 width=0.9 margin="0.18,0.06"]',
        'edge [color="#6A737D" arrowsize=0.6 tooltip=" "]',
    ]
    frames = [frame for frame in view.frames if frame.part.kind != "span" or frame.part in framed]
    return "\n".join([*lines, *_nested_boxes(writer, frames), *_arrows(view), "}\n"])
