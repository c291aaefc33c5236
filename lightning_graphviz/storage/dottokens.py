"""Finds a digraph in a text, and splits it into DOT's tokens. Each step takes linear time."""

import re
from typing import NamedTuple

from ..values.errors import GraphError

# Any character past ASCII is a letter, but for spaces: web pages indent with no-break ones.
_NAME = r"[^\s\x00-@\[-^`{-\x7f][^\s\x00-/:-@\[-^`{-\x7f]*"
_NUMERAL = r"-?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)"
_TOKEN = re.compile(
    r"\s*(?:(?P<comment>(?://|#)[^\n]*|/\*.*?\*/)"
    rf'|(?P<bare>{_NAME}|{_NUMERAL})|"(?P<quoted>[^"\\]*(?:\\.[^"\\]*)*)"'
    r'|(?P<cut>"|/\*|\Z)|(?P<sign>->|.))',
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_UNESCAPED = {'\\"': '"', "\\\n": ""}  # other escapes are left for labels to read
OP_WORDS = ("Backward", "AccumulateGrad", "CopySlices", "CppFunction", "CppNode")  # an autograd graph has some
_ANGLE = re.compile("[<>]")
_KEYWORDS = frozenset({"strict", "digraph", "graph", "subgraph", "node", "edge"})
_COMMENT_OR_KEYWORD = re.compile(
    r"(?:^|(?<=\*/))[ \t]*(?:(?://|#)[^\n]*|/\*.*?(?:\*/|\Z))|\b(?P<keyword>strict|digraph)\b",
    re.MULTILINE | re.IGNORECASE | re.DOTALL | re.ASCII,
)


class Html(str):
    """A string that stood between angle brackets."""


class Tokens:
    """The token at hand is `text`. Its `kind` is "id", a keyword in lower case, or the sign itself."""

    def __init__(self, source: str, start: int) -> None:
        self._source = source
        self.position = start  # just past the token at hand
        self.kind = self.text = ""

    def advance(self) -> None:
        while True:
            match = _TOKEN.match(self._source, self.position)
            assert match and match.lastgroup  # every character starts some token
            self.position, group = match.end(), match.lastgroup
            if group != "comment":
                break
        text = match[group]
        if group == "bare":
            self.kind = text.lower() if text.lower() in _KEYWORDS else "id"
        elif group == "quoted":
            self.kind = "id"
            if "\\" in text:
                text = _ESCAPE.sub(lambda escape: _UNESCAPED.get(escape[0], escape[0]), text)
        elif group == "cut":
            raise self._cut_off()
        elif text == "<":
            self.kind, text = "id", self._html()
        else:
            self.kind = text
        self.text = text

    def _html(self) -> Html:
        start, depth = self.position, 1
        for angle in _ANGLE.finditer(self._source, start):
            depth += 1 if angle[0] == "<" else -1
            if not depth:
                self.position = angle.end()
                return Html(self._source[start : angle.start()])
        raise self._cut_off()

    def _cut_off(self) -> GraphError:
        self.position = len(self._source)
        return GraphError("the DOT is cut off: its closing brace is missing")

    def error(self, what: str) -> GraphError:
        line = self._source.count("\n", 0, self.position) + 1
        return GraphError(f"{what} on line {line}")

    def skip(self, kind: str) -> bool:
        """Pass the token at hand, if it is of this kind."""
        if self.kind != kind:
            return False
        self.advance()
        return True

    def take(self, kind: str) -> str:
        """Pass the token at hand, which must be of this kind."""
        text = self.text
        if not self.skip(kind):
            raise self.error(f"{self._verdict()}: unexpected {text[:40]!r}")
        return text

    def _verdict(self) -> str:
        has_ops = any(word in self._source for word in OP_WORDS)
        return "the DOT is damaged" if has_ops else "it is no autograd graph, nor valid DOT"

    def take_id(self) -> str:
        """One id, or several that `+` joins."""
        parts = [self.take("id")]
        while self.skip("+"):
            parts.append(self.take("id"))
        return parts[0] if len(parts) == 1 else "".join(parts)


class Digraph(NamedTuple):
    tokens: Tokens  # at the opening brace
    strict: bool


def _header(tokens: Tokens) -> Digraph | None:
    try:
        tokens.advance()
        strict = tokens.skip("strict")
        if not tokens.skip("digraph"):
            return None
        if tokens.kind == "id":
            tokens.take_id()
    except GraphError:
        return None
    return Digraph(tokens, strict) if tokens.kind == "{" else None


def find_digraph(text: str) -> Digraph:
    """The first digraph. Comments and prose before it are passed over, also where they say "digraph"."""
    allowance = 8 * len(text)  # each false start may read to the end, which would add up to quadratic time
    for match in _COMMENT_OR_KEYWORD.finditer(text):
        if match["keyword"]:
            tokens = Tokens(text, match.start())
            if digraph := _header(tokens):
                return digraph
            allowance -= tokens.position - match.start()
            if allowance < 0:
                break
    raise GraphError("it is neither a capture's record nor a DOT digraph")
