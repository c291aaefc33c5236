"""fsspec URLs, plain and chained."""

import shutil
from pathlib import Path

import fsspec
import pytest
from helpers import DATA, Lit, fit
from msgspec.structs import replace

from lightning_graphviz import GraphCallback, load
from lightning_graphviz.storage.files import Place

VERSION_1 = DATA / "version-1.json"
CHAINS = ["", "filecache::", "simplecache::", "blockcache::", "simplecache::filecache::"]


@pytest.fixture(autouse=True)
def memory():
    fs = fsspec.filesystem("memory")
    fs.makedirs("/urls", exist_ok=True)
    yield fs
    fs.rm("/urls", recursive=True)


def test_training_writes_through_a_chain(memory):
    url = "filecache::memory://urls/graphs"
    fit(Lit(), GraphCallback(dirpath=url))
    assert memory.isfile("/urls/graphs/step=0/capture.json")
    assert not Path("/urls").exists()
    assert load(url).graph().ops


@pytest.mark.parametrize("chain", CHAINS)
def test_a_rewritten_record_is_read_anew(chain, memory):
    url = f"{chain}memory://urls/capture.json"
    for step in (1, 2):
        replace(load(VERSION_1), step=step).save(url)
        assert load(url).step == step
    assert memory.ls("/urls", detail=False) == ["/urls/capture.json"]


@pytest.mark.parametrize("chain", CHAINS)
def test_of_two_that_race_for_a_folder_one_wins(chain, memory, monkeypatch):
    folder = Place(f"{chain}memory://urls/step=0")
    with monkeypatch.context() as patch:  # neither sees the other's folder in time
        patch.setattr(type(memory), "exists", lambda _, path: path in memory.store)
        assert [folder.claim(), folder.claim()] == [True, False]


@pytest.mark.parametrize("prefix", ["file://", "simplecache::file://", "filecache::"])
def test_a_chain_that_ends_on_the_local_disk(prefix, tmp_path):
    load(VERSION_1).save(f"{prefix}{tmp_path}/run/capture.json")
    assert load("run") == load(f"{prefix}{tmp_path}/run") == load(VERSION_1)


def test_a_run_in_an_archive(memory):
    Place("run/step=0/capture.json").write(VERSION_1.read_bytes())
    memory.put_file(shutil.make_archive("run", "zip", ".", "run"), "/urls/run.zip")
    assert load("zip://run::simplecache::memory://urls/run.zip") == load(VERSION_1)


@pytest.mark.parametrize("url", ["file.txt", "memory://transaction/file.txt"])
def test_a_write_is_no_part_of_the_users_transaction(url):
    place = Place(url)
    with fsspec.core.url_to_fs(url)[0].transaction:
        place.write(b"ours")
        assert place.read() == b"ours"
