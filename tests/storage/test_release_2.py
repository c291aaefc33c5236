"""What the second release stored opens whole, and equals a new run of the same code."""

import json

import pytest
from helpers import needs_shapes
from release_2_runs import DATA, RUNS, train

from lightning_graphviz import GraphError, diff, load
from lightning_graphviz.findings import judge

RECORDS = sorted(path.relative_to(DATA).as_posix() for path in DATA.rglob("capture.json"))


def test_the_data_has_each_kind_of_observation():
    text = "".join((DATA / name).read_text() for name in RECORDS)
    kinds = "unreached only_zeros copies twins dropouts_in_eval module_calls foreign holders growth silences leftovers"
    assert all(f'"{kind}":' in text for kind in [*kinds.split(), "standstills"])


@pytest.mark.parametrize("name", RECORDS)
def test_todays_rules_find_in_an_old_record_what_was_found_then(name):
    capture = load(DATA / name)
    stored = json.loads((DATA / name).read_bytes())["capture"].get("findings", [])
    assert [finding.message for finding in capture.findings] == [finding["message"] for finding in stored]
    assert judge(capture).findings == capture.findings
    capture.save("again.json")
    assert load("again.json") == capture


@pytest.mark.parametrize("run", RUNS)
def test_an_old_history_opens_whole(run, cli):
    shown = cli("show", DATA / run, "--json").json["history"]
    stored = json.loads((DATA / run / "graphs/step=0/history.json").read_bytes())["history"]
    assert {key: shown[key] for key in stored} == stored


@needs_shapes
@pytest.mark.parametrize("run", RUNS)
def test_a_new_run_equals_the_old_one(run):
    train(run, "new")
    changes = diff(DATA / run, "new", settings=True)
    assert (changes.same, changes.findings_new, changes.findings_gone) == (True, (), ())
    assert load("new").fingerprint == load(DATA / run).fingerprint


@pytest.mark.parametrize("observed", [7, {"growth": {}, "silences": [1]}, {"standstills": [{}]}, {"scale": "x"}])
def test_a_damaged_old_record_is_called_damaged(observed, tmp_path):
    file = json.loads((DATA / RECORDS[0]).read_bytes())
    file["capture"]["observed"] = observed
    (tmp_path / "bad.json").write_text(json.dumps(file))
    with pytest.raises(GraphError, match="damaged"):
        load("bad.json")
