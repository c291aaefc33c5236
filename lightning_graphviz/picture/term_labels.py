"""A loss's terms in words."""

from collections.abc import Sequence

from ..values.nodes import Term
from ..values.text import clip, plural
from .wrapping import wrap

_MOST_NAME_CHARS = 24  # of a name in a formula
_MOST_FORMULA_CHARS = 44  # what a box's line holds
_MOST_PLACE_CHARS = 70  # on a box; the tooltip has the rest
_SHARE_LINE = 20  # characters; a frame is twice as wide as its title
_UNNAMED_PLACE = "its meeting with other terms"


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


def summary(term: Term) -> str:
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
