"""A loss's terms in the report, in `show` and in a notebook."""

import html
import json
import math
import re

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace
from tensorboard.plugin_util import markdown_to_safe_html

from lightning_graphviz import Capture, Graph
from lightning_graphviz.outputs.report import report_markdown, run_findings, summary_json
from lightning_graphviz.outputs.tables import term_tables, training_table
from lightning_graphviz.values.graph import Finding, Model, Parameter
from lightning_graphviz.values.measurements import Measured
from lightning_graphviz.values.nodes import Node, Term

NAMES = ("encoder.weight", "encoder.bias", "decoder.weight")
RECON = Term("recon", 1.0, 0.52341, (3,), ("encoder", "decoder"), 0.75, "the output of encoder", "vae.py:30")
KL = Term("kl", 0.1, 12.0, (3,), ("encoder",), 0.25, "the output of encoder", "vae.py:31")
DEAD = Term("accuracy", -1.0, 0.5, source="vae.py:32", cut="argmax")


def graph_of(*terms, names=NAMES, discarded=()):
    model = Model(parameters=tuple(Parameter(name, (2,), optimizers=(0,)) for name in names), optimizers=("Adam",))
    op = Node("op", "AddBackward0", tuple(range(len(names))), source="vae.py:33")
    nodes = (*(Node("parameter", name) for name in names), op, Node("output", inputs=(len(names),)))
    return Graph(nodes, model=model, terms=terms, measured=Measured(discarded=discarded))


def capture_of(*terms, **options):
    graph = graph_of(*terms, **options)
    return Capture((graph,), graph.model)


def shown(capture, cli, *options):
    capture.save("capture.json")
    status, out, _ = cli("show", "capture.json", *options)
    assert status == 0
    return out


def html_rows(page):
    rows = re.findall("<tr>(.*?)</tr>", page, re.DOTALL)
    return [[html.unescape(cell) for cell in re.findall("<t[dh][^>]*>(.*?)</t[dh]>", row)] for row in rows]


PAGES = {
    "report": lambda capture: MarkdownIt().enable("table").render(report_markdown(capture)),
    "Text tab": lambda capture: markdown_to_safe_html(report_markdown(capture)),
    "notebook": lambda capture: capture._repr_html_().partition("<figure")[0],
}


@pytest.mark.parametrize("page", PAGES)
def test_the_terms_and_the_matrix(page):
    assert html_rows(PAGES[page](capture_of(RECON, KL, DEAD)))[-7:] == [
        ["term", "weight", "value", "share", "share measured at", "trains", "line"],
        ["recon", "1", "0.5234", "75%", "the output of encoder", "encoder, decoder", "vae.py:30"],
        ["kl", "0.1", "12", "25%", "the output of encoder", "encoder", "vae.py:31"],
        ["accuracy", "-1", "0.5", "", "", "nothing (cut by argmax)", "vae.py:32"],
        ["modules", "recon", "kl", "accuracy"],
        ["encoder", "yes", "yes", ""],
        ["decoder", "yes", "", ""],
    ]


def test_show_has_them_too(cli):
    lines = [" ".join(line.split()) for line in shown(capture_of(RECON, KL), cli).splitlines()]
    assert "kl 0.1 12 25% the output of encoder encoder vae.py:31" in lines
    start = lines.index("Which term of loss trains which module")
    assert lines[start + 1 : start + 4] == ["modules recon kl", "encoder yes yes", "decoder yes"]


def test_a_matrix_of_one_row_is_left_out():
    (table,) = term_tables(graph_of(RECON, replace(KL, trains=RECON.trains)))
    assert [row[table.header.index("trains")] for row in table.rows] == ["encoder, decoder"] * 2


def test_show_leaves_out_empty_columns(cli):
    lines = shown(capture_of(replace(KL, share=None, met_at="")), cli).splitlines()
    assert lines[lines.index("Terms of loss") + 1].split() == ["term", "weight", "value", "trains", "line"]


@pytest.mark.parametrize(("terms", "count"), [((), 0), ((RECON,), 0), ((KL,), 1), ((replace(DEAD, weight=1.0),), 1)])
def test_one_term_is_shown_only_if_it_tells_something(terms, count):
    assert len(term_tables(graph_of(*terms))) == count


@pytest.mark.parametrize(
    ("fields", "column", "text"),
    [
        ({"weight": None}, "weight", "unknown"),
        ({"value": "non-finite"}, "value", "non-finite"),
        ({"share": 0.0}, "share", "0%"),
        ({"share": 0.001}, "share", "under 1%"),
        ({"share": 0.999}, "share", "over 99%"),
        ({"trains": (), "nodes": ()}, "trains", "nothing"),
        ({"trains": ()}, "trains", "nothing of the model"),
        ({"trains": (), "cut": ""}, "trains", "nothing (cut from the graph)"),
    ],
)
def test_a_cell(fields, column, text):
    table = term_tables(graph_of(RECON, replace(KL, **fields)))[0]
    assert table.rows[1][table.header.index(column)] == text


def test_a_discarded_gradient_trains_nothing():
    capture = capture_of(RECON, KL, discarded=("decoder.weight",))
    table, matrix = term_tables(capture.graph())
    assert [row[5] for row in table.rows] == ["encoder; decoder (reached, not updated by this loss)", "encoder"]
    assert matrix.rows == [["encoder", "yes", "yes"], ["decoder", "reached only", ""]]
    assert training_table(capture)[1][2:] == ("loss (reached, not updated by this loss)", "none (held by Adam)")


def test_the_tables_are_bounded():
    names = [f"heads.{number}.weight" for number in range(64)]
    terms = [Term(f"t{bit}", trains=tuple(n for i, n in enumerate(names) if i >> bit & 1)) for bit in range(100)]
    table, matrix = term_tables(graph_of(*terms, names=names))
    assert (len(table.rows), table.rows[-1][0]) == (41, "60 more terms")
    assert matrix.header == ["modules", "t0", "t1", "t2", "t3", "t4", "any of 95 more"]
    assert (len(matrix.rows), matrix.rows[-1][0]) == (13, "51 more rows")


@pytest.mark.parametrize("page", PAGES)
def test_names_stay_text(page):
    name = "<img src=x> | *a* `b` [c](d)"
    graph = replace(
        graph_of(RECON, replace(KL, name=name, met_at=name, source=name), replace(DEAD, cut=name)), name=name
    )
    text = PAGES[page](Capture((graph,), graph.model))
    assert not re.search("<(img|em|a)[ >]", text)
    assert [name, "0.1", "12", "25%", name, "encoder", name] in html_rows(text)
    assert ["modules", "recon", name, "accuracy"] in html_rows(text)


def test_a_name_cannot_steer_the_terminal_or_shift_a_column(cli):
    out = shown(capture_of(RECON, replace(KL, name="\033[2J\n")), cli)
    header, row = (next(line for line in out.splitlines() if line.startswith(start)) for start in ("term", "\\x1b"))
    assert "\033" not in out
    assert header.index("weight") == row.index("0.1")


def test_the_json(cli):
    (graph,) = json.loads(shown(capture_of(KL, DEAD), cli, "--json"))["graphs"]
    assert graph["terms"][0] == {
        "name": "kl",
        "weight": 0.1,
        "value": 12.0,
        "trains": ["encoder"],
        "share": 0.25,
        "met_at": "the output of encoder",
        "source": "vae.py:31",
    }
    assert (graph["terms"][1]["trains"], graph["terms"][1]["share"]) == ([], None)


def test_the_json_is_valid_for_numbers_that_are_not_finite():
    summary = summary_json(capture_of(Term("a", math.inf, "non-finite", share=math.nan)), [])
    (term,) = json.loads(json.dumps(summary, allow_nan=False))["graphs"][0]["terms"]
    assert term["weight"] == term["value"] == term["share"] == "non-finite"


@pytest.mark.parametrize(("own", "expected"), [("vae.py:7", "vae.py:7"), ("", "vae.py:33")])
def test_a_findings_own_line_comes_before_that_of_its_op(own, expected):
    finding = Finding("dead-term", "warning", (), "", places=(("loss", 3),), source=own)
    assert run_findings([replace(capture_of(), findings=(finding,))])[0].source == expected
