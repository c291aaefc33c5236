import torch
from helpers import needs_constants, recorded
from torch import nn

from lightning_graphviz import Graph, load
from lightning_graphviz.outputs.report import report_markdown
from lightning_graphviz.outputs.tables import memory_json, memory_tables
from lightning_graphviz.values.nodes import Call, Node


def test_a_storage_counts_once_for_its_first_saver_and_blocks_share_a_row():
    calls = (Call(), Call("blocks.0.act", "ReLU"), Call("blocks.1.act", "ReLU"), Call("head", "Linear"))
    savers = [(1, (0,)), (2, (1,)), (3, (1, 2)), (0, (0, 3))]
    nodes = tuple(Node("op", "MulBackward0", call=call, saved=saved) for call, saved in savers)
    (table,) = memory_tables(Graph(nodes, calls=calls, storages=(300, 400, 200, 100)))
    assert table.title == "Saved for backward by loss: 1 kB"
    assert table.rows == [
        ("blocks.0–1.act", "ReLU", "700 B", "70%"),
        ("head", "Linear", "200 B", "20%"),
        ("(top level)", "", "100 B", "10%"),
    ]


def test_the_rows_add_up_to_the_total():
    calls = (Call(), *(Call(name, "Linear") for name in "abcdefg"))
    nodes = tuple(Node("op", "MmBackward0", call=index + 1, saved=(index,)) for index in range(7))
    (table,) = memory_tables(Graph(nodes, calls=calls, storages=(1, 2, 3, 4, 5, 6, 7)))
    assert [row[0] for row in table.rows] == [*"gfedc", "(all others)"]
    assert table.rows[-1][2] == "3 B"


def test_nothing_is_said_where_no_storage_was_seen():
    graph = Graph((Node("op", "AddBackward0"),))
    assert (memory_tables(graph), memory_json(graph)) == ([], None)


@needs_constants
def test_show_and_the_report_give_it(cli):
    recorded(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), torch.ones(2, 4)).save("capture.json")
    capture = load("capture.json")
    (table,) = memory_tables(capture.graph())
    assert table.rows[0][:3] == ("1", "Tanh", "64 B")
    assert table.title in report_markdown(capture)
    assert table.title in cli("show", "capture.json", "--memory").out
    assert table.title not in cli("show", "capture.json").out
    saved = cli("show", "capture.json", "--json").json["graphs"][0]["saved_for_backward"]
    assert (saved["bytes"], saved["largest"][0]) == (96, {"modules": ["1"], "class": "Tanh", "bytes": 64})
