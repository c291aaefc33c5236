"""Parses DOT into nodes and edges, by Graphviz's grammar and in linear time.

pydot takes seconds on a few thousand nodes, and Graphviz's own parser needs native libraries and keeps
only a node's last declaration, which in torchviz files is not always the one that matters.
"""

import html
import re
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import NamedTuple

from ..values.errors import GraphError
from .record import MOST_NESTING

NEITHER = "neither a capture's record nor a DOT digraph"
_CUT_OFF = "the DOT is cut off: its closing brace is missing"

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
        return GraphError(_CUT_OFF)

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


class _Header(NamedTuple):
    tokens: Tokens  # at the opening brace
    strict: bool


def _header(tokens: Tokens) -> _Header | None:
    try:
        tokens.advance()
        strict = tokens.skip("strict")
        if not tokens.skip("digraph"):
            return None
        if tokens.kind == "id":
            tokens.take_id()
    except GraphError:
        return None
    return _Header(tokens, strict) if tokens.kind == "{" else None


def find_digraph(text: str) -> _Header:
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
    raise GraphError(f"it is {NEITHER}")


Attributes = dict[str, str]

_KEPT = frozenset({"label", "fillcolor", "style", "dir", "key"})  # so that defaults are cheap to copy
MOST_BYTES, MOST_NODES = 96 * 2**20, 1_000_000  # enough for a capture at the default `max_nodes`
_MOST_EDGES = 4 * MOST_NODES
_LONG = 2**18  # characters. A longer text is first judged by counting words, as a parse reads about a megabyte a second
# A short text can stand for a huge graph, as in `{a b …} -> {c d …}`. It may stand for this many edges,
# and one more for each of its characters.
_FREE_EDGES = 100_000
_LABEL_CHARS_PER_EDGE = 16
_NO_OP = "it is no autograd graph: no node is a backward op"


@dataclass
class DotFile:
    nodes: dict[str, list[Attributes]] = field(default_factory=dict)  # every declaration, in order
    defaults: dict[str, Attributes] = field(default_factory=dict)  # those in force where each node first appears
    edges: list[tuple[str, str, Attributes]] = field(default_factory=list)


@dataclass
class _Subgraph:
    """It outlasts its closing brace, as a subgraph with a name can be opened again."""

    defaults: dict[str, Attributes] = field(default_factory=lambda: {"node": {}, "edge": {}})  # set in it
    named: dict[str, "_Subgraph"] = field(default_factory=dict)
    spans: list[slice] = field(default_factory=list)  # its members, among the parser's mentions


_End = list[str] | _Subgraph  # what stands on one side of an arrow


@dataclass
class _Scope:
    """A subgraph whose closing brace is yet to come."""

    subgraph: _Subgraph
    defaults: dict[str, Attributes]  # its own, over those that it inherits
    first_mention: int
    ends: list[_End] = field(default_factory=list)  # of the statement under way


class _Parser:
    def __init__(self, digraph: _Header, allowance: int, most_nodes: int) -> None:
        self._tokens, self._strict = digraph
        self._allowance, self._most_nodes = allowance, most_nodes
        self._found = DotFile()
        self._mentions: list[str] = []  # a node's name for each time that it appears
        self._edge_at: dict[tuple[str, str, str | None], int] = {}  # edges that a later statement can mean again
        self._scopes = [_Scope(_Subgraph(), {"node": {}, "edge": {}}, 0)]

    def parse(self) -> DotFile:
        tokens = self._tokens
        tokens.take("{")
        while True:
            scope = self._scopes[-1]
            if tokens.kind in ("{", "subgraph"):
                self._open_subgraph()
            elif tokens.kind == "id" or scope.ends:
                self._node_list()
            elif tokens.kind in ("graph", "node", "edge"):
                self._set_defaults()
            elif tokens.kind != "}":
                tokens.take(";")
            elif len(self._scopes) > 1:
                self._close_subgraph()
            else:
                return self._found  # what follows the last brace need not be DOT

    def _spend(self, edges: int) -> None:
        self._allowance -= edges
        if self._allowance < 0:
            raise self._tokens.error("its subgraphs, lists or defaults stand for too large a graph")

    def _attributes(self) -> Attributes:
        tokens, found = self._tokens, {}
        while tokens.skip("["):
            while not tokens.skip("]"):
                key = tokens.take_id()
                value = tokens.take_id() if tokens.skip("=") else ""
                if key in _KEPT:
                    found[key] = value
                _ = tokens.skip(",") or tokens.skip(";")
        return found

    def _set_defaults(self) -> None:
        scope, kind = self._scopes[-1], self._tokens.kind
        self._tokens.advance()
        attributes = self._attributes()
        attributes.pop("key", None)
        if kind != "graph":
            scope.subgraph.defaults[kind].update(attributes)
            scope.defaults[kind] = scope.defaults[kind] | attributes  # a copy: earlier nodes keep the old one

    def _open_subgraph(self) -> None:
        tokens, outer, subgraph = self._tokens, self._scopes[-1], _Subgraph()
        if len(self._scopes) >= MOST_NESTING:
            raise tokens.error(f"subgraphs are nested more than {MOST_NESTING:,} deep")
        if tokens.skip("subgraph") and tokens.kind == "id":
            subgraph = outer.subgraph.named.setdefault(tokens.take_id(), subgraph)
        tokens.take("{")
        defaults = {kind: outer.defaults[kind] | own for kind, own in subgraph.defaults.items()}
        self._scopes.append(_Scope(subgraph, defaults, len(self._mentions)))

    def _close_subgraph(self) -> None:
        self._tokens.take("}")
        scope = self._scopes.pop()
        if len(self._mentions) > scope.first_mention:
            scope.subgraph.spans.append(slice(scope.first_mention, len(self._mentions)))
        self._add_end(scope.subgraph)

    def _node_list(self) -> None:
        tokens = self._tokens
        name = tokens.take_id()
        if not self._scopes[-1].ends and tokens.skip("="):  # an attribute of the graph
            tokens.take_id()
            return
        names = [self._node(name)]
        while tokens.skip(","):
            names.append(self._node(tokens.take_id()))
        self._add_end(names)

    def _node(self, name: str) -> str:
        while self._tokens.skip(":"):  # a port
            self._tokens.take_id()
        if name not in self._found.nodes:
            if len(self._found.nodes) >= MOST_NODES:
                raise self._tokens.error(f"it has more than {MOST_NODES:,} nodes")
            if len(self._found.nodes) >= self._most_nodes:
                raise GraphError("it is no autograd graph: it has more nodes than labels")
            self._found.nodes[name] = []
            self._found.defaults[name] = defaults = self._scopes[-1].defaults["node"]
            self._spend_on_label(name, defaults)
        self._mentions.append(name)
        return name

    def _spend_on_label(self, name: str, attributes: Attributes) -> None:
        """Many nodes can share one long label, and a label can repeat its node's long name."""
        if label := attributes.get("label"):
            self._spend((len(label) + label.count("\\N") * len(name)) // _LABEL_CHARS_PER_EDGE)

    def _add_end(self, end: _End) -> None:
        """Add to the statement under way, and finish it unless an arrow follows."""
        scope = self._scopes[-1]
        scope.ends.append(end)
        if self._tokens.skip("->"):
            return
        ends, scope.ends = scope.ends, []
        attributes = self._attributes()
        if len(ends) == 1 and isinstance(end, list):
            for name in end:
                self._spend_on_label(name, attributes)
                self._found.nodes[name].append(attributes)
        elif len(ends) > 1:
            with_defaults = scope.defaults["edge"] | attributes
            for tails, heads in pairwise(map(self._members, ends)):
                self._spend(len(tails) * len(heads))
                for tail, head in product(tails, heads):
                    self._edge(tail, head, attributes, with_defaults)

    def _members(self, end: _End) -> list[str]:
        if isinstance(end, list):
            return end
        self._spend(sum(span.stop - span.start for span in end.spans))
        return list(dict.fromkeys(name for span in end.spans for name in self._mentions[span]))

    def _edge(self, tail: str, head: str, attributes: Attributes, with_defaults: Attributes) -> None:
        edges = self._found.edges
        if self._strict or "key" in attributes:
            at = self._edge_at.setdefault((tail, head, None if self._strict else attributes["key"]), len(edges))
            if at < len(edges):
                _, _, earlier = edges[at]
                edges[at] = (tail, head, earlier | attributes)
                return
        if len(edges) >= _MOST_EDGES:
            raise self._tokens.error(f"it has more than {_MOST_EDGES:,} edges")
        edges.append((tail, head, with_defaults))


def parse(text: str) -> DotFile:
    """The first digraph in a text, with the attributes that tell the parts of an autograd graph apart."""
    most_nodes = _most_nodes(text) if len(text) > _LONG else MOST_NODES
    return _Parser(find_digraph(text), _FREE_EDGES + len(text), most_nodes).parse()


def _most_nodes(text: str) -> int:
    """That it can have if it is an autograd graph, each of whose nodes has a label, or is named for its op or shape."""
    labels, ops = text.count("label"), sum(map(text.count, OP_WORDS))
    if max(labels, ops) > MOST_NODES:
        raise GraphError(f"it has more than {MOST_NODES:,} nodes")
    if text.count("->") > _MOST_EDGES:
        raise GraphError(f"it has more than {_MOST_EDGES:,} edges")
    if not ops:
        raise GraphError(_NO_OP)
    if "}" not in text:
        raise GraphError(_CUT_OFF)
    return labels + ops + text.count("(") + 1_000


def label_text(label: str, node: str = "") -> str:
    """A node's label as Graphviz shows it."""
    if "\\" in label:
        meanings = {"n": "\n", "l": "\n", "r": "\n", "N": node}
        label = re.sub(r"\\(.)", lambda escape: meanings.get(escape[1], escape[1]), label, flags=re.DOTALL)
    if "&" in label:
        label = re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), label)
    return label.removesuffix("\n")
