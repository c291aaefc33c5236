"""The DOT reader against Graphviz itself."""

import subprocess
from pathlib import Path

import pytest
from helpers import program
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lightning_graphviz import GraphError, load
from lightning_graphviz.storage import dotfile

LIST_ALL = r"""
N { printf("%s|%s|%s\n", $.name, aget($, "label"), aget($, "fillcolor")) }
E { printf("%s|%s|%s|%s\n", $.tail.name, $.head.name, aget($, "style"), aget($, "dir")) }
"""
IDS = ["a", "b", "c", "d", '"a"', "<b>", "_1", "größe", "图", "1", "-1", ".5", "2.", "-2.50", '"node"', "nodes", '"}"']
IDS += ['"x" + "y"', "xy", '"x\\\ny"', r'"q\"r"', r'"s\\"', '"// /* #"', "<<i>t</i>>", r'"\N"']

ids = st.sampled_from(IDS[:4]) | st.sampled_from(IDS)
gaps = st.sampled_from([" ", " ", " ", "\n", "\t", " /* } \n */ ", ' // "\n', "\n# {\n"])


def keyword(word):
    return st.sampled_from([word, word.upper(), word.title()])


def attributes(draw, *keys):
    words = []
    for _ in range(draw(st.integers(1, 2))):
        words.append("[")
        for key in draw(st.lists(st.sampled_from(keys), max_size=2)):
            words += [key, "=", draw(ids), draw(st.sampled_from(["", ",", ";"]))]
        words.append("]")
    return words


def end(draw, depth, strict):
    if depth < 3 and draw(st.integers(0, 2)) == 0:
        name = draw(st.sampled_from([None, "", "s", '"s"', "t"]))
        return [*([] if name is None else [draw(keyword("subgraph")), name]), *body(draw, depth + 1, strict)]
    ports = st.sampled_from(["", "", ":p", ':"p":ne'])
    return [" , ".join(draw(ids) + draw(ports) for _ in range(draw(st.integers(1, 2))))]


def body(draw, depth, strict):
    words = ["{"]
    for kind in draw(st.lists(st.sampled_from(["node", "edge", "graph", "=", 1, 2, 2, 3]), max_size=6 - 2 * depth)):
        if kind == "=":
            words += ["label", "=", draw(ids)]
        elif isinstance(kind, str):
            words += [draw(keyword(kind)), *attributes(draw, "label", "fillcolor", "style", "dir")]
        else:
            words += end(draw, depth, strict)
            for _ in range(kind - 1):
                words += ["->", *end(draw, depth, strict)]
            if draw(st.booleans()):  # what a key means in a strict graph depends on Graphviz's version
                words += attributes(draw, "label", "fillcolor", "style", "dir", "color" if strict else "key")
        words.append(draw(st.sampled_from(["", ";"])))
    return [*words, "}"]


@st.composite
def digraphs(draw):
    strict = draw(st.booleans())
    words = [draw(keyword("strict")) if strict else "", draw(keyword("digraph")), draw(st.just("") | ids)]
    spaces = draw(st.lists(gaps, min_size=1, max_size=4))
    return "".join(word + spaces[at % len(spaces)] for at, word in enumerate(words + body(draw, 0, strict)))


@settings(max_examples=2 * settings.default.max_examples)
@given(digraphs())
@example("digraph { a; node [label=X] b; a; subgraph s { node [label=Y] c; a } d; subgraph s { e } }")
@example("digraph { subgraph s { a } node [label=Z] x -> subgraph s { b } subgraph t { subgraph s {} -> q } }")
@example("strict digraph { a -> b [style=x] edge [style=y] a -> b [dir=z] a -> a -> a; b -> a }")
@example("digraph { a -> b [key=1 style=x] a -> b [key=1 dir=y] a -> b [key=2] edge [key=3] a -> b; a -> b }")
@example("digraph{a->{b->c[style=i]{d d}}[style=o]1->-1.5->.5{e f}[label=R]}")
def test_the_same_nodes_and_edges_as_graphviz(text):
    theirs = subprocess.run([program("gvpr"), LIST_ALL], input=text, capture_output=True, encoding="utf-8", check=True)
    assert "syntax error" not in theirs.stderr
    found = dotfile.parse(text)
    ours = [f"{tail}|{head}|{edge.get('style', '')}|{edge.get('dir', '')}" for tail, head, edge in found.edges]
    for name, declarations in found.nodes.items():
        node = {key: value for one in (found.defaults[name], *declarations) for key, value in one.items()}
        ours.append(f"{name}|{node.get('label', '')}|{node.get('fillcolor', '')}")
    assert sorted(ours) == sorted(theirs.stdout.splitlines())


def read(text):
    Path("graph.dot").write_text(text, "utf-8")
    return load("graph.dot")


LEAF = r'w [label="w<1>\n (2)" fillcolor=lightblue] '
OPS = "a [label=AccumulateGrad] e [label=ExpBackward0] s [label=SinBackward0] c [label=AddBackward0] "
EDGES = "w -> a a -> e a -> s e -> c s -> c "
PLAIN = f"digraph {{ {LEAF}{OPS}{EDGES}}}"
REWRITTEN = {
    "subgraphs as ends": LEAF + OPS + "w -> a -> {e s} -> c",
    "lists as ends": LEAF + OPS + "w -> a -> e, s -> c",
    "node defaults": "{ node [label=ExpBackward0] e } " + LEAF + OPS.replace("[label=ExpBackward0]", "") + EDGES,
    "edge defaults": LEAF + OPS + EDGES + 'edge [dir=none] node [label="(2)" fillcolor=orange] t -> e -> t',
    "names as labels": LEAF + r'node [label="\N"] w -> AccumulateGrad -> {ExpBackward0 SinBackward0} -> AddBackward0',
    "a look in two statements": r'w [label="w&lt;1&#62;\l (2)\l"] w [fillcolor=LightBlue] ' + OPS + EDGES,
    "an HTML title": "label=<<b>My model</b>> " + LEAF + OPS + EDGES,
}


@pytest.mark.parametrize("form", REWRITTEN)
def test_a_rewritten_graph_is_the_same(form):
    assert read(f"digraph {{ {REWRITTEN[form]} }}") == read(PLAIN)


@pytest.mark.parametrize(
    "prose",
    [
        "下面是用 torchviz 导出的 digraph 文件。请帮我看看为什么编码器部分的参数在训练过程中一直没有梯度\n",
        "图如下",
        'My digraph "is broken:\n',
        "Is this digraph <right?\n",
        "/* one */ /* digraph { a } */ ",
    ],
)
def test_prose_before_the_graph(prose):
    assert read(prose + PLAIN) == read(PLAIN)


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        ("c -> 1402", "'1402' has no label"),
        ("c [label=<<b>AddBackward0</b>>]", "HTML label"),
        ("c -- e", "unexpected '-'"),
        ("c -> node", "unexpected 'node'"),
        ("{ c -> }", "unexpected '}'"),
    ],
)
def test_what_is_refused(statements, cause):
    with pytest.raises(GraphError, match=cause):
        read(PLAIN[:-1] + statements + "}")
