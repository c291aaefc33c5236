"""An op's attributes as its user wrote them: torch keeps a word such as "mean" as a number."""

from ..values.flat_settings import setting_texts
from .edits import Attribute

_WORDS: dict[str, dict[object, str]] = {
    "reduction": {0: "none", 1: "mean", 2: "sum"},
    "interpolation_mode": {0: "bilinear", 1: "nearest", 2: "bicubic"},
    "padding_mode": {0: "zeros", 1: "border", 2: "reflection"},
    "padding_idx": {-1: "none"},
}
_MODES: dict[str, dict[object, str]] = {
    "EmbeddingBag": {0: "sum", 1: "mean", 2: "max"},
    "Rnn": {0: "RNN with ReLU", 1: "RNN with tanh", 2: "LSTM", 3: "GRU"},
}


def attribute_text(op: str, attribute: Attribute) -> str:
    words = _MODES.get(op, {}) if attribute.name == "mode" else _WORDS.get(attribute.name, {})
    before, after = setting_texts([words.get(value, value) for value in (attribute.before, attribute.after)])
    return f"{attribute.name} {before} → {after}"
