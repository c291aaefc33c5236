"""`Picture`: one graph, folded to a budget, laid out, and written as files."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from ..values.errors import GraphError
from ..values.graph import Finding, Graph
from ..values.regions import splice, with_modules_around_regions
from .complete import complete_dot
from .dot import to_dot
from .engine import BITMAP_LIMIT, Engine
from .fold import Budget, Folding, fold
from .labels import Labels
from .marks import Marks, mark_findings
from .options import MOST_BOXES, PictureOptions
from .outline import Outline
from .parts import Part, Turns, narrowed
from .prepare import focus, with_stand_ins
from .svg import TITLE_MARKER, Svg, svg_size
from .view import View, make_view

_OVERVIEW = Budget(boxes=12, width=480, height=1100, detail=False)  # shown on a 350 px card
# The share of its boxes that a picture keeps when it came out too large. The bounds make sure of progress,
# and keep one wide row from folding all else away.
_LEAST_KEPT, _MOST_KEPT = 0.6, 0.9
_LABELS_KEPT = 5 * MOST_BOXES  # the largest view's with its frames, so that the next labels only what is new
_MOST_LAYOUTS = 3  # each gives more room to the titles that are still crossed


class Drawing:
    """A view, laid out so that no edge crosses a frame's title."""

    def __init__(self, view: View, engine: Engine, write: Callable[..., str]) -> None:
        """`write` is `to_dot`, with its options."""
        self.view, self._engine = view, engine
        room: dict[str, float] = {}
        for _ in range(_MOST_LAYOUTS):
            dot = write(view, room=room)
            svg = Svg(engine.render(dot, ["svg"])["svg"])
            crossed = svg.place_titles()
            if not crossed:
                break
            room |= crossed
        svg.centre_text()
        self.svg = bytes(svg)
        self.dot = dot.replace(f' BGCOLOR="{TITLE_MARKER}"', "")

    def file(self, suffix: str, zoom: float = 1) -> bytes:
        if suffix in ("svg", "dot"):
            return self.svg if suffix == "svg" else self.dot.encode()
        if suffix == "png":
            with suppress(GraphError):  # without resvg: Graphviz's own, unzoomed and with its titles unmoved
                return self._engine.rasterize(self.svg, zoom)
        return self._engine.render(self.dot, [suffix])[suffix]


class Picture:
    """One graph, ready to be drawn at any size. `marks` replaces the marks of the findings."""

    def __init__(
        self,
        graph: Graph,
        options: PictureOptions,
        engine: Engine,
        *,
        findings: Iterable[Finding] = (),
        marks: Marks | None = None,
        heading: tuple[str, str] | None = None,
    ) -> None:
        self._options, self._engine = options, engine
        self._labels = lru_cache(_LABELS_KEPT)(Labels)
        self.title = " · ".join(filter(None, [graph.calls[0].kind, graph.name]))
        self.subtitle = ""
        graph = with_modules_around_regions(graph)
        if graph.regions and not options.complete:
            spliced = splice(graph)
            graph, findings = spliced.graph, map(spliced.finding, findings)
        marks = marks or mark_findings(graph, tuple(findings))
        if options.module:
            graph, marks = focus(graph, marks, options.module)
            self.title = f"{options.module} only, of {self.title}"
        self.moved: Mapping[int, int] = {}  # for a whole, folded picture, each node's index in the outline's graph
        if not options.module and not options.complete:
            graph, marks, self.moved = with_stand_ins(graph, marks)
        if heading:
            self.title, self.subtitle = heading
        self.outline = Outline(graph, marks, apart=options.color == "gradient")

    def full(self, formats: Sequence[str]) -> dict[str, bytes]:
        if self._options.complete:
            return self._complete(formats)
        drawing = self.fitted(tooltips=set(formats) != {"png"})
        return {suffix: drawing.file(suffix) for suffix in ("svg", "dot", *formats)}

    def view(self, folding: Folding, turns: Turns = frozenset()) -> View:
        return make_view(folding, self.title, self.subtitle, lambda part: self._labels(narrowed(part, turns)))

    def draw(self, view: View, *, tooltips: bool, overview: bool = False, framed: Collection[Part] = ()) -> Drawing:
        write = partial(to_dot, color=self._options.color, overview=overview, framed=framed, tooltips=tooltips)
        return Drawing(view, self._engine, write)

    def fitted(self, *, tooltips: bool, overview: bool = False) -> Drawing:
        """Sizes are only estimated before the layout, so a picture that comes out too large is folded further."""
        options, detail = self._options, self._options.color != "gradient"
        asked = Budget(options.boxes, options.pixels, options.pixels, options.depth, detail, options.module)
        budget = _OVERVIEW if overview else asked
        while True:
            view = self.view(fold(self.outline, budget))
            drawing = self.draw(view, tooltips=tooltips, overview=overview)
            width, height = svg_size(drawing.svg)
            room = min(budget.width / (width + 2), budget.height / (height + 2))
            if room >= 1 or len(view.boxes) == 1:
                return drawing
            budget = budget._replace(boxes=int(len(view.boxes) * min(_MOST_KEPT, max(_LEAST_KEPT, room))))

    def overview(self) -> bytes:
        drawing = self.fitted(tooltips=False, overview=True)
        return drawing.file("png", zoom=(_OVERVIEW.width - 1) / svg_size(drawing.svg)[0])

    def _complete(self, formats: Sequence[str]) -> dict[str, bytes]:
        files = self._engine.render(
            complete_dot(self.outline.graph, page=False), list(dict.fromkeys(["svg", *formats]))
        )
        if "png" in formats and (side := max(svg_size(files["svg"]))) > BITMAP_LIMIT:
            raise GraphError(f"the complete graph is {side:,.0f} px long, too much for a PNG; use SVG, or one module")
        return files
