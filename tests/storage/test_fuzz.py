"""Any input gives a graph or a GraphError, soon; and whatever loads is the same as itself."""

import json
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import DATA
from hypothesis import example, given
from hypothesis import strategies as st

from lightning_graphviz import Capture, GraphError, diff, load
from lightning_graphviz.cli import main
from lightning_graphviz.compare.union import MergedGraph
from lightning_graphviz.outputs.report import report_markdown
from lightning_graphviz.picture.dot import to_dot
from lightning_graphviz.picture.drawing import Picture
from lightning_graphviz.picture.engine import Engine
from lightning_graphviz.picture.fold import Budget, fold
from lightning_graphviz.picture.options import PictureOptions
from lightning_graphviz.picture.view import make_view
from lightning_graphviz.storage import record
from lightning_graphviz.values import paths
from lightning_graphviz.values.graph import Model, Parameter
from lightning_graphviz.values.ops import op_name
from lightning_graphviz.values.text import markdown

VERSION_1 = DATA / "version-1.json"


@contextmanager
def time_limit(seconds=3):
    """In processor time, which a busy machine does not stretch. It also interrupts a regular expression."""
    if not hasattr(signal, "setitimer"):
        pytest.skip("this system has no interval timer")
    before = signal.signal(signal.SIGVTALRM, lambda *_: pytest.fail(f"no answer in {seconds} s"))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def use(content):
    """Whatever loads must be good for all that follows."""
    Path("fuzzed").write_bytes(content if isinstance(content, bytes) else content.encode())
    with time_limit():
        try:
            capture = load("fuzzed")
        except GraphError:
            return
        capture.save("again.json")
        again = load("again.json")
        assert not diff(capture, again)
        assert again.fingerprint == capture.fingerprint
        assert capture.fingerprint in report_markdown(capture)
        assert main(["show", "fuzzed"]) == 0
        MergedGraph(diff(capture, VERSION_1)).graph.lint()
        for graph in capture.graphs:
            outline = Picture(graph, PictureOptions(), Engine(), findings=capture.findings).outline
            assert to_dot(make_view(fold(outline, Budget(60, 3200, 3200)), ""), "gradient")


names = st.lists(st.sampled_from(["", "a", "b", "0", "1", "01", "²", "٣", "weight"]), max_size=3).map(".".join)
ops = st.sampled_from(["Add", "Mul", "Addmm", "Mm", "View", "T", "Slice", "Split", "ToCopy", "Pow", "Convolution", ""])
ops = ops.map("{}Backward0".format)
shapes = st.lists(st.sampled_from([0, 1, 2, 2**62, None]), max_size=2)
values = st.sampled_from([0, 1, 1.0, True, -0.0, -1, 2**63, 1e308, "nan", None, [], [1, 2.0]])


@st.composite
def dot_graphs(draw):
    count = draw(st.integers(1, 9))
    lines = []
    for node in range(count):
        if draw(st.booleans()):
            label = draw(ops | st.just("AccumulateGrad")) + draw(st.sampled_from(["", "\n-\ndim: 0", "\n-\ndim: 1"]))
            colour = draw(st.sampled_from(["lightgrey", "lightgrey", "darkolivegreen1"]))
        else:
            label = f"{draw(names)}\n {draw(st.sampled_from(['()', '(2)', '(3, ?)', '(2L,)']))}"
            colour = draw(st.sampled_from(["lightblue", "lightblue", "orange", "darkolivegreen1", "darkolivegreen3"]))
        lines.append(f'{node} [label="{label}" fillcolor={colour}]')
        sources = draw(st.lists(st.integers(0, node - 1), max_size=3)) if node else []
        styles = st.sampled_from(["", "", "", "[style=dotted]", "[dir=none]"])
        lines += [f"{source} -> {node} {draw(styles)}" for source in sources]
    return "\n".join(["digraph {", *lines, f"sum [label=SumBackward0] {count - 1} -> sum", "}"])


def with_parameters(*labels):
    leaves = " ".join(f'{i} [label="{name}\\n ({i})" fillcolor=lightblue] {i} -> s' for i, name in enumerate(labels))
    return f"digraph {{ s [label=StackBackward0] {leaves} }}"


@given(dot_graphs())
@example(with_parameters(".fc.weight", "fc.weight", "fc.", "fc..weight", ".", "..", "", "fc", ".0", "0"))
@example(with_parameters("twice", "twice", "", ""))
def test_any_dot_graph(text):
    use(text)


@given(dot_graphs(), st.data())
def test_damaged_dot(text, data):
    content = bytearray(text.encode())
    signs = [*'{}[]<>"\\,;:=+#\0\r', "->", "/*", "//", "subgraph ", "node ", "digraph ", "\\N", "&#0;", "3 -> 1 "]
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(content)))
        junk = st.sampled_from(signs).map(str.encode) | st.binary(max_size=3)
        content[at : at + data.draw(st.integers(0, 3))] = data.draw(junk)
    use(bytes(content))


@st.composite
def graphs(draw, name):
    parents = [draw(st.integers(0, at)) for at in range(draw(st.integers(0, 3)))]
    calls = [{}, *({"path": draw(names), "kind": "Block", "parent": parent} for parent in parents)]
    nodes = []
    for at in range(draw(st.integers(1, 8))):
        kind = draw(st.sampled_from(["parameter", "op", "op", "op", "parameter", "leaf", "output", "base", "input"]))
        node = {
            "kind": kind,
            "name": draw(ops if kind == "op" else names),
            "call": draw(st.integers(0, len(calls) - 1)),
        }
        node["shapes"] = draw(st.lists(st.none() | shapes, max_size=2))
        if kind == "parameter":
            node["aliases"] = draw(st.lists(names, max_size=1))
        elif kind != "leaf" and at:
            node["inputs"] = draw(st.lists(st.integers(0, at - 1) | st.none(), max_size=3))
            attr = st.tuples(st.sampled_from(["alpha", "start", "end", "dim"]), values)
            node["attrs"] = draw(st.lists(attr, max_size=2))
            node["hides"] = draw(st.lists(names, max_size=1))
        nodes.append(node)
    return {"name": name, "nodes": nodes, "calls": calls, "exact": draw(st.booleans())}


def test_a_parameter_without_a_name():
    use(record.encode(Capture(load(VERSION_1).graphs, Model((("", "Net"),), (Parameter(""),)))))
    assert diff("fuzzed", VERSION_1)


@given(st.data())
def test_any_record(data):
    parameter = st.fixed_dictionaries({"name": names, "shape": st.none() | shapes, "trainable": st.booleans()})
    capture = {
        "graphs": [data.draw(graphs(name)) for name in data.draw(st.lists(names, min_size=1, max_size=2, unique=True))],
        "model": {
            "modules": data.draw(st.lists(st.tuples(names, st.sampled_from(["Linear", ""])), max_size=3)),
            "parameters": data.draw(st.lists(parameter, max_size=4)),
        },
    }
    use(json.dumps({"format": "lightning-graphviz", "version": 1, "capture": capture}))


@given(st.data())
def test_a_damaged_record(data):
    document = json.loads(VERSION_1.read_bytes())
    slots, stack = [], [document]
    while stack:
        holder = stack.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            slots.append((holder, key))
            stack += [holder[key]] * isinstance(holder[key], (dict, list))
    for _ in range(data.draw(st.integers(1, 3))):
        holder, key = slots[data.draw(st.integers(0, len(slots) - 1))]
        if isinstance(holder[key], str):
            holder[key] = data.draw(names | ops | st.sampled_from(["op", "output", "leaf", "base", "input"]))
        else:
            holder[key] = data.draw(st.integers(-1, 12) | values | st.sampled_from([2**70, [None], {}]))
    use(json.dumps(document))


N = 50_000
NODES = " ".join(map(str, range(5_000)))
HOSTILE = {
    "a long word": "digraph " + "图" * N,
    "false starts": "digraph。" * N,
    "open comments": "digraph /* " * N,
    "open HTML": "digraph < " * N,
    "open quotes": 'digraph { "' + '\\"' * N,
    "spaces": "strict" + " " * N + "\r" * N + "\t" * N + "!",
    "nearly a shape": 'digraph { a [label="(' + "128, " * N + '0.5)"] }',
    "nearly an op": 'digraph { a [label="' + "Backward0" * N + '!"] }',
    "many dimensions": 'digraph { s [label=SumBackward0] w [fillcolor=lightblue label="w\\n('
    + "999999999999, " * N
    + ')"] w -> s }',
    "all to all": f"digraph {{ {{ {NODES} }} -> {{ {NODES} }} }}",
    "a subgraph used often": "digraph { subgraph s {" + "a " * 10_000 + "}" + "subgraph s {} -> b " * 10_000 + "}",
    "nested ends": "digraph {" + "{" * 1_900 + NODES + "} -> a" * 1_900 + "}",
    "many defaults": "digraph {" + "".join(f"node [k{i}=1] {i} " for i in range(10_000)) + "}",
    "a shared label": 'digraph { node [label="AddBackward0' + "\\n" * N + f'"] {NODES} }}',
    "a repeated name": "digraph { " + "a" * N + ' [label="' + "\\N" * N + '"] }',
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_text_is_refused_in_time(name):
    Path("hostile").write_bytes(HOSTILE[name].encode())
    with time_limit(), pytest.raises(GraphError):
        load("hostile")


@pytest.mark.parametrize("function", [op_name.__wrapped__, markdown, paths.pattern], ids=lambda f: f.__name__)
def test_a_long_name_takes_linear_time(function):
    for unit in ("::", "Backward0", "1", " ", "_", "Cudnn"):
        with time_limit():
            assert function(f"Backward{unit * N}!").endswith("!")
            assert function(f"{unit * N}!").endswith("!")
