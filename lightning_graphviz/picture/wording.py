"""The words for constants and for a loss's terms, and their breaking into lines."""

import re
from collections.abc import Sequence

from ..values.graph import Graph
from ..values.nodes import Node, Scalar, Term
from ..values.ops import op_name
from ..values.text import clip, plural
from .outline import Item, factor_of
from .parts import Part

_MOST_LINES = 6

_SIGNS = {"Mul": "×", "Div": "÷"}

# The attributes that say what an op computes, each with the word before its value. The tooltip has the rest.
_DIM = {"dim": "dim"}
_SHOWN_ATTRIBUTES = {
    "Pow": {"exponent": ""},
    "LeakyRelu": {"negative_slope": ""},
    "Clamp": {"min": "min", "max": "max"},
    "ClampMin": {"min": ""},
    "ClampMax": {"max": ""},
    "Softmax": _DIM,
    "LogSoftmax": _DIM,
    "Logsumexp": _DIM,
    "Sum": _DIM,
    "Mean": _DIM,
}

_MOST_NAME_CHARS = 24  # of a name in a formula
_MOST_FORMULA_CHARS = 44  # what a box's line holds
_MOST_PLACE_CHARS = 70  # on a box; the tooltip has the rest
_SHARE_LINE = 20  # characters; a frame is twice as wide as its title
_UNNAMED_PLACE = "its meeting with other terms"


def _pieces(word: str, longest: int) -> list[str]:
    """A word stays whole if it can. Else it breaks after a dot, then after an underscore, then anywhere."""
    pieces = [word]
    for breaks in (r"(?<=\.)", r"(?<=_)", rf"(.{{{longest}}})"):
        split = (re.split(breaks, piece) if len(piece) > longest else [piece] for piece in pieces)
        pieces = [part for parts in split for part in parts if part]
    return pieces


def wrap(text: str, width: int, longest_word: int) -> list[str]:
    """Lines of about `width` characters. Only text too long for all the lines is shortened."""
    lines = [""]
    for word in re.split(r"(?<= )", clip(text, _MOST_LINES * longest_word)):
        for piece in _pieces(word, longest_word):
            if lines[-1] and len(lines[-1] + piece.rstrip()) > width:
                lines.append("")
            lines[-1] += piece
    return [line.rstrip() for line in lines if line]


def factor_text(node: Node) -> str:
    factor, name = factor_of(node), op_name(node.name)
    if factor is None or name not in _SIGNS:
        return ""
    if name == "Div" and node.inputs[:1] == (None,):
        return f"{number_text(factor)} ÷"
    return f"{_SIGNS[name]} {number_text(factor)}"


def attribute_text(node: Node) -> str:
    attrs, shown = dict(node.attrs), _SHOWN_ATTRIBUTES.get(op_name(node.name), {})
    given = [name for name in shown if attrs.get(name) not in (None, ())]
    return " ".join(f"{shown[name]} {number_text(attrs[name])}".strip() for name in given)


def number_text(value: Scalar | tuple[Scalar, ...]) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(number_text, value))
    if isinstance(value, float):
        is_count = value.is_integer() and abs(value) < 1e6  # 65536 is better known than 6.554e+04
        return str(int(value)) if is_count else f"{value:.4g}"
    return str(value)


def _constant(graph: Graph, item: Item) -> str:
    """Of an op, of a dropout, or of a module that is one op."""
    if item.kind == "module":
        if (rate := graph.calls[item.call].rate) is not None:
            return number_text(rate)
        if len(item.children) == 1:
            item = item.children[0]
    if item.kind != "op":
        return ""
    node = graph.nodes[item.nodes[-1]]
    return factor_text(node) or attribute_text(node)


class ConstantLabels:
    """What a part says of its constants, over all the turns that it stands for."""

    def __init__(self, part: Part) -> None:
        graph, turns = part.tree.outline.graph, part.turns
        self._texts = [_constant(graph, turn[0]) for turn in turns] if len(part.body) == 1 else [""]
        self._varies = len({tuple(item.constants for item in turn) for turn in turns}) > 1
        self._is_product = part.kind == "op" and bool(factor_text(graph.nodes[part.body[0].nodes[-1]]))
        # Beside a repeat's `×12`, a `× 0.1` would be misread.
        self._in_title = bool(self._texts[0]) and not self._varies and not part.period

    def title(self, name: str) -> str:
        """`Pow 2`, `Dropout 0.3`, or a product's factor alone."""
        if not self._in_title:
            return name
        return self._texts[0] if self._is_product else f"{name} {self._texts[0]}"

    @property
    def note(self) -> str:
        """What the title does not say."""
        first = self._texts[0]
        if not self._varies:
            return f"each {first}" if first and not self._in_title else ""
        last = next((text for text in reversed(self._texts) if text != first), None)
        return "constants vary" if last is None else f"varies: {first or 'none'} … {last or 'none'}"


def weight_text(term: Term) -> str:
    return "weight varies or unknown" if term.weight is None else f"weight {term.weight:.3g}"


def value_text(term: Term) -> str:
    if term.value is None:
        return ""
    return "value not finite" if isinstance(term.value, str) else f"value {term.value:.3g}"


def _percent(share: float) -> str:
    percent = f"{share:.0%}"
    if percent == "0%" and share > 0:
        return "<1%"
    return ">99%" if percent == "100%" and share < 1 else percent


def share_and_place(term: Term, most_chars: int = 500) -> str:
    """The place comes before the figure, so that no line of it reads as a share of the whole gradient."""
    if term.share is None:
        return ""
    return f"gradient share at {clip(term.met_at or _UNNAMED_PLACE, most_chars)}: {_percent(term.share)}"


def share_detail(term: Term) -> str:
    if term.share is None:
        return ""
    return f"{_percent(term.share)} at {term.met_at or _UNNAMED_PLACE}; elsewhere it may be larger or smaller"


def idle_text(term: Term) -> str:
    """Why a term trains nothing, if so."""
    if term.cut is not None:
        return f"trains nothing: cut by {term.cut}" if term.cut else "trains nothing"
    return "" if term.nodes else "has no gradient"


def effect_lines(term: Term) -> list[str]:
    """What it does to the gradient."""
    if idle := idle_text(term):
        return [idle]
    return wrap(share_and_place(term, _MOST_PLACE_CHARS), _SHARE_LINE, _MOST_FORMULA_CHARS)


def term_summary(term: Term) -> str:
    return ", ".join(filter(None, [weight_text(term), value_text(term), idle_text(term)]))


def formula(terms: Sequence[Term]) -> str:
    """`recon + 0.1 × kl`; or the count of terms, where that would not fit on a box."""
    text = " ".join(map(_summand, terms)).removeprefix("+ ")
    return text if len(text) <= _MOST_FORMULA_CHARS else plural(len(terms), "term")


def _summand(term: Term) -> str:
    name = clip(term.name, _MOST_NAME_CHARS)
    if term.weight is None:
        return f"+ ? × {name}"
    sign, size = "−" if term.weight < 0 else "+", abs(term.weight)
    return f"{sign} {name}" if size == 1 else f"{sign} {size:.3g} × {name}"
