import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import DATA, Lit, fit, mlp, recorded

from lightning_graphviz import GraphError, diff, load, make_dot
from lightning_graphviz.storage import record
from lightning_graphviz.storage.dotfile import Tokens
from lightning_graphviz.storage.files import Place

VERSION_1 = DATA / "version-1.json"


def public(shared, name):
    return shared / "public" / f"{name}.dot"


def test_the_published_pairs(shared):
    assert not diff(public(shared, "v1_ssd_lf"), public(shared, "v1_ssd_crlf"))
    assert not diff(public(shared, "v2_gpt_block_saved"), public(shared, "v2_gpt_block_attrs"))
    shapes = diff(public(shared, "v2_poisson_a"), public(shared, "v2_poisson_b"))
    assert ([change.kind for change in shapes.changes], shapes.ops_added, shapes.ops_removed) == (["shape"], 0, 0)
    assert "512" in shapes.changes[0].message
    (block,) = diff(public(shared, "v2_gpt_v5"), public(shared, "v2_gpt_v6")).changes
    assert (block.kind, block.subject) == ("added", "ffwd")
    assert load(shared / "reference/ranker_pasted_from_web.txt") == load(shared / "reference/ranker.dot")


@pytest.mark.parametrize("name", ["other_micrograd", "other_torchview"])
def test_another_tools_dot_is_refused(name, shared):
    with pytest.raises(GraphError, match="no autograd graph"):
        load(public(shared, name))


def torchviz_text(dim=1):
    model = torch.nn.ModuleDict({"größe": mlp()})
    output = model["größe"](torch.ones(2, 4)).softmax(dim)
    return make_dot(output, dict(model.named_parameters()), show_attrs=True, show_saved=True).source


FORMS = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "comments": lambda text: ("// a digraph {\n# 1\n" + text.replace("{", '{ /* } " */ // }\n', 1)).encode(),
    "a graph commented out": lambda text: ("/* old:\ndigraph { a -> b }\n*/\n" + text).encode(),
    "fence": lambda text: f"My \"model {{ isn't learning:\n```dot\n{text}```\nAny idea?".encode(),
    "text on its line": lambda text: f"Out[3]: {text}".encode(),
    "no-break spaces": lambda text: text.replace("\t", "\xa0\xa0").encode(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["graph", "notes.md", "capture.json"])
def test_a_dot_file_in_any_form(form, name):
    Path("plain.dot").write_bytes(torchviz_text().encode())
    Path(name).write_bytes(FORMS[form](torchviz_text()))
    assert load(name) == load("plain.dot")


def test_attributes_that_both_files_show_are_compared():
    for dim in (0, 1):
        Path(f"{dim}.dot").write_bytes(torchviz_text(dim).encode())
    assert [change.message for change in diff("0.dot", "1.dot").changes] == ["loss: Softmax dim 0 → 1"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_reformatted_record(encoding):
    Path("pretty").write_text(json.dumps(json.loads(VERSION_1.read_bytes()), indent=2, sort_keys=True), encoding)
    assert load("pretty") == load(VERSION_1)


def test_a_record_in_a_code_fence():
    Path("pasted").write_bytes(b"My {capture}:\n```json\n" + VERSION_1.read_bytes() + b"```\nAny idea?")
    assert load("pasted") == load(VERSION_1)


def test_version_1_opens_whole():
    capture, stored = load(VERSION_1), json.loads(VERSION_1.read_bytes())["capture"]
    assert json.loads(record.encode(capture))["capture"] == stored | {"observed": {"final": True}}
    assert [(graph.name, graph.ops, graph.leaves) for graph in capture.graphs] == [("loss", 8, 4)]
    assert sorted(finding.code for finding in capture.warnings) == ["double-activation", "no-gradient", "not-optimized"]
    assert capture.model.optimizers == ("Adam",)
    assert capture.fingerprint == "3d2f9b2163778ce5"


@pytest.mark.pictures
def test_every_path_into_a_run():
    fit(Lit())
    run = Path("lightning_logs/version_0")
    inside = [run.parent, run, *run.rglob("*")]
    assert len(inside) > 12
    assert {load(path) for path in inside} == {load(run)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0", "neither"),
        (b"digraph { a -> b }", "no autograd graph"),
        (b"digraph { a [label=Start] b [label=End] a -> b }", "no autograd graph"),
        (b"digraph { a [label=AddBackward0] a -> a }", "cycle"),
        (b'digraph { a [label="AddBackward0', "cut off"),
        (b"digraph { a [label=AddBackward0]\n", "cut off"),
        (b"digraph {\n a -> ; }", "no autograd graph.*unexpected ';' on line 2"),
        (b"digraph {\n a [label=AddBackward0] -> ; }", "damaged: unexpected '->' on line 2"),
        (b"digraph {" + b"{" * 100_000, "nested more than 2,000"),
        (b'{"format":"lightning-graphviz","version":1,"capture":{"graphs":[{"no', "damaged or cut off"),
        (b'{"format":"lightning-graphviz","version":9,"capture":7}', "version is 9.*upgrade"),
        (b'{"format":"lightning-graphviz","version":1,"capture":{"graphs":[]}}', "at least one graph"),
        (
            b'{"format":"lightning-graphviz","version":1,"capture":{"graphs":[{"nodes":[{"kind":"op","inputs":[0]}]}]}}',
            "not there",
        ),
        (b'{"a":' + b"[" * 200_000, "damaged"),
        (b'{"name": "package"}', "no record of a capture"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_one_line_and_exit_2(content, cause, cli):
    Path("bad").write_bytes(content)
    with pytest.raises(GraphError, match=cause):
        load("bad")
    status, out, err = cli("show", "bad")
    assert (status, out, err.count("\n")) == (2, "", 1)


@pytest.mark.parametrize(
    ("line", "lines", "cause"),
    [
        ("{} [label=MulBackward0]\n", 1_000_001, "more than 1,000,000 nodes"),
        ("{};", 2_000_000, "no autograd graph: it has more nodes than labels"),
        ("0->1;", 4_000_001, "more than 4,000,000 edges"),
    ],
)
def test_a_huge_dot_file_is_refused_without_being_parsed(line, lines, cause, monkeypatch):
    Path("huge.dot").write_text("digraph {a [label=AddBackward0];" + "".join(map(line.format, range(lines))) + "}")
    tokens, advance = [], Tokens.advance
    monkeypatch.setattr(Tokens, "advance", lambda self: (tokens.append(None), advance(self))[1])
    with pytest.raises(GraphError, match=cause):
        load("huge.dot")
    assert len(tokens) < 10_000


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_is_refused_by_its_first_bytes(zipped, monkeypatch):
    torch.save({"weight": torch.randn(2**19)}, "model.pt", _use_new_zipfile_serialization=zipped)
    read = Place.read
    monkeypatch.setattr(Place, "read", lambda place, most: read(place, most))  # never the whole of it
    with pytest.raises(GraphError, match="neither a capture's record nor a DOT"):
        load("model.pt")


def test_bad_folders_and_a_huge_file():
    Path("empty").mkdir()
    for name in ("a", "b"):
        Path(f"sweep/{name}").mkdir(parents=True)
        shutil.copy(VERSION_1, f"sweep/{name}/capture.json")
    with open("huge", "wb") as file:
        file.truncate(record.MOST_BYTES + 1)
    causes = {
        "empty": "no capture.json",
        "sweep": "2 runs.*sweep/a",
        "gone": "no such",
        "huge": "512 MiB",
        "no://x": "not known",
    }
    for path, cause in causes.items():
        with pytest.raises(GraphError, match=cause):
            load(path)


def test_a_record_of_the_very_next_format_is_refused():
    recorded(mlp(), torch.ones(1, 4)).save("capture.json")
    stored = json.loads(Path("capture.json").read_bytes())
    stored["version"] += 1
    Path("capture.json").write_text(json.dumps(stored))
    with pytest.raises(GraphError, match="upgrade lightning-graphviz"):
        load("capture.json")
