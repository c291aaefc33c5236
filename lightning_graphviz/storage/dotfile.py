"""Parses DOT into nodes and edges.

pydot takes seconds on a few thousand nodes, and Graphviz's own parser needs native libraries and keeps
only a node's last declaration, which in torchviz files is not always the one that matters.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from ..errors import GraphError
from .record import MOST_NESTING, MOST_NODES

Attributes = dict[str, str]

_SKIP = r"\s+|//[^\n]*|/\*.*?\*/|(?<![^\n])\#[^\n]*"
_QUOTED = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_WORD = r"(?:[\w.]|-(?![>-])|[^\x00-\x7f])+"
_TOKEN = re.compile(rf"{_SKIP}|({_QUOTED}|->|{_WORD}|/\*|.)", re.DOTALL)
_START = re.compile(
    rf"^[ \t]*(?://|\#)[^\n]*|^[ \t]*/\*.*?(?:\*/|\Z)|(?P<graph>\bdigraph\b\s*(?:(?:{_QUOTED}|{_WORD})\s*)?\{{)",
    re.MULTILINE | re.IGNORECASE | re.DOTALL,
)
_SIGNS = frozenset("{}[]=;,:+") | {"->"}


@dataclass
class DotFile:
    nodes: dict[str, list[Attributes]] = field(default_factory=dict)  # every declaration, in order
    edges: list[tuple[str, str, Attributes]] = field(default_factory=list)


def body_start(text: str) -> int | None:
    """Where the first digraph's body begins. Comments and other text before it are passed over."""
    return next((match.end() for match in _START.finditer(text) if match["graph"]), None)


class _Parser:
    def __init__(self, text: str, start: int) -> None:
        self._text, self._at = text, start
        self._tokens = self._scan(start)
        self.token = next(self._tokens)

    def _scan(self, start: int) -> Iterator[str]:
        for match in _TOKEN.finditer(self._text, start):
            if token := match[1]:
                self._at = match.start()
                if token in ('"', "/*"):
                    break
                yield token
        raise GraphError("the DOT is cut off: its closing brace is missing")

    def refuse(self, what: str) -> GraphError:
        return GraphError(f"{what} on line {self._text.count(chr(10), 0, self._at) + 1}")

    def take(self) -> str:
        token, self.token = self.token, next(self._tokens)
        return token

    def skip(self, token: str) -> bool:
        return self.token == token and bool(self.take())

    def word(self) -> str:
        if self.token == "<":
            raise self.refuse("it is no autograd graph: it has an HTML label")
        if self.token in _SIGNS or not (
            len(self.token) > 1 or self.token.isalnum() or self.token in "_." or self.token > "\x7f"
        ):
            raise self.refuse(f"the DOT is damaged: unexpected {self.token!r}")
        parts = [self.take()]
        while self.skip("+"):
            parts.append(self.take())
        return "".join(part[1:-1].replace("\\\n", "") if part[0] == '"' else part for part in parts)

    def node(self) -> str:
        name = self.word()
        while self.skip(":"):  # a port
            self.word()
        return name

    def attributes(self) -> Attributes:
        found = {}
        while self.skip("["):
            while not self.skip("]"):
                key = self.word()
                found[key] = self.word() if self.skip("=") else ""
                _ = self.skip(",") or self.skip(";")
        return found


def parse(text: str) -> DotFile:
    """The first digraph in a text."""
    start = body_start(text)
    if start is None:
        raise GraphError("it is neither a capture's record nor a DOT digraph")
    parser, found, depth = _Parser(text, start), DotFile(), 1
    while parser.token != "}" or depth > 1:
        if parser.token in ("{", "}", ";"):
            depth += {"{": 1, "}": -1, ";": 0}[parser.take()]
            if depth > MOST_NESTING:
                raise parser.refuse(f"subgraphs are nested more than {MOST_NESTING:,} deep")
        elif parser.token.lower() in ("graph", "node", "edge"):
            parser.take()
            parser.attributes()
        elif parser.token.lower() == "subgraph":
            parser.take()
            _ = parser.token == "{" or parser.word()
        else:
            _statement(parser, found)
    return found


def _statement(parser: _Parser, found: DotFile) -> None:
    names = [parser.node()]
    if parser.skip("="):
        parser.word()
        return
    while parser.skip("->"):
        names.append(parser.node())
    attributes = parser.attributes()
    for name in names:
        found.nodes.setdefault(name, [])
    if len(names) == 1:
        found.nodes[names[0]].append(attributes)
    found.edges += [(tail, head, attributes) for tail, head in pairwise(names)]
    if len(found.nodes) > MOST_NODES or len(found.edges) > 4 * MOST_NODES:
        raise GraphError(f"it has more than {MOST_NODES:,} nodes or {4 * MOST_NODES:,} edges")


def label_text(label: str) -> str:
    """A label as Graphviz shows it."""
    if "\\" in label:
        label = re.sub(r"\\(.)", lambda m: "\n" if m[1] in "nlr" else m[1], label, flags=re.DOTALL)
    return label.replace("&amp;", "&")
