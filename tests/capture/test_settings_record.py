"""What is recorded of settings: plain data of bounded size, no secret, under every loop."""

import re
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import loops
import numpy as np
import pytest
import torch
from helpers import Lit, fit, mlp
from msgspec import json
from msgspec.structs import replace
from torch import nn

from lightning_graphviz import Capture, GraphCallback, GraphError, diff, load, trace, watch
from lightning_graphviz.values.flat_settings import flat_settings
from lightning_graphviz.values.settings import text_digest


def capture_of(net):
    graph = trace(net(torch.randn(2, 4)), net)
    return Capture((graph,), graph.model)


def stored(*, logged=True, **config):
    """What comes back from a file of a model with these hyperparameters."""
    model = Lit()
    model.save_hyperparameters(config, logger=logged)
    graph = trace(model.net(torch.randn(2, 4)), model)
    Capture((graph,), graph.model).save("capture.json")
    return {name.removeprefix("hparams."): value for name, value in load("capture.json").model.settings.hyperparameters}


@pytest.mark.parametrize(
    "config",
    [
        {"api_key": "plain"},
        {"apiKey": 12345},
        {"WANDB_API_KEY": "plain"},
        {"hf_token": "plain"},
        {"db": {"password": 1234}},
        {"credentials": {"user": "me"}},
        {"servers": [{"secret": "plain"}]},
        {"headers": [("Authorization", "plain")]},
        {"url": "postgresql://me:plain@example.invalid/data"},
        {"urls": ["https://example.invalid/data?sig=plain"]},
        {"note": "hf_" + "a" * 30},
        {"note": "0123456789abcdef" * 2},
        {"argv": ["train.py", "--password", "plain"]},
        {"note": "x" * 500 + " password=plain"},
    ],
)
def test_secrets_are_left_out(config):
    assert stored(**config) == {}


def test_what_only_sounds_like_a_secret_is_kept():
    config = {"pad_token_id": 0, "num_tokens": 9, "key_dim": 4, "pad_token": "<pad>", "tokenizer": "bpe", "rank": 8}
    config |= {"num_key_value_heads": 2, "author": "me", "model": "Wav2Vec2ForSequenceClassification"}
    assert stored(**config) == config


PRIVATE = {
    "dbpass": "PRIVATE",
    "env": {"PGPASS": "PRIVATE", "/home/PRIVATE/a.csv": 1, "PRIVATE@example.invalid": 0.5},
    "login": ("me", "PRIVATE"),
    "classes": [f"PRIVATE{number}" for number in range(30)],
    "prompt": "PRIVATE " * 40,
}


def model_with(config):
    class Named(nn.Conv1d):
        def __init__(self, owner):
            super().__init__(2, 1, 1, padding_mode="reflect")
            self.owner = owner

    net = nn.Sequential(Named(config["dbpass"]))
    net.config = Namespace(**config, layout=torch.float16, rate=0.1)
    return net


def watched(config, logdir):
    net = model_with(config)
    optimizer = torch.optim.LBFGS(
        [{"params": net.parameters(), "name": config["dbpass"]}], line_search_fn="strong_wolfe"
    )
    with watch(net, optimizer, logdir):
        net(torch.randn(2, 4)).sum().backward()
    return load(logdir)


def test_a_text_that_is_not_published_anyway_is_stored_nowhere():
    settings = flat_settings(watched(PRIVATE, "runs"))
    assert not [path for path in Path("runs").rglob("*") if path.is_file() and b"PRIVATE" in path.read_bytes()]
    kept = {value for value in settings.values() if isinstance(value, (str, float))}
    assert {"reflect", "strong_wolfe", "float16", 0.1} <= kept


LOCATIONS = ["https://example.invalid/a", "/home/me/a", "C:\\me", "~/a", "--data=/a", "s3://b/k", "-I/home/alice/x"]
LOCATIONS += ["-O2 -isystem/opt/x", "@/etc/x", "db.corp.internal:5432/x", "db.corp.internal", "node7:29500", "10.1.2.3"]


@pytest.mark.parametrize("text", LOCATIONS)
def test_even_a_logged_text_is_no_url_or_absolute_path(text):
    found = stored(where=text, many=["mnist", text], model="org/name")
    assert (found["model"], found["many"]) == ("org/name", ("mnist", found["where"]))
    assert re.fullmatch(r"\(text \w{4}\)", found["where"])


def test_a_logged_text_that_only_looks_like_a_location_is_kept():
    texts = ("torch.optim.Adam", "data/train.csv", "../x", "</s>", "cuda:0", "train[:100]", "a / b", "org/Net-3.1-8B")
    assert stored(texts=texts) == {"texts": texts}


@pytest.mark.parametrize("logged", [True, False])
def test_a_name_that_sounds_secret_hides_no_number_and_no_change(logged):
    found = stored(logged=logged, secret_dim=8, use_auth=True, auth_tries=3, sort_key="len", key_norm="rms")
    digests = {"sort_key": text_digest("len"), "key_norm": text_digest("rms")}
    assert found == {"secret_dim": 8, "use_auth": True, "auth_tries": 3} | digests


def test_a_credential_that_is_not_logged_leaves_no_digest_either():
    assert stored(logged=False, password="a", db_pass="a", secret_key="a", auth={"user": "a"}, pin_code=1234) == {}


USERS = {"users": {"alice smith": 1, "db.corp.internal": 2, "first": {"city": "Oslo"}}}


def test_a_key_that_is_no_plain_word_is_as_private_as_a_text():
    assert not re.search("alice|corp|Oslo", str(found := stored(logged=False, **USERS)))
    assert found.keys() == {f"users.{key}" for key in (*map(text_digest, list(USERS["users"])[:2]), "first.city")}
    assert "corp" not in str(stored(**USERS))


@pytest.mark.parametrize("logger", [True, False])
def test_hyperparameters_are_public_only_if_there_is_a_logger(logger):
    model = Lit()
    model.save_hyperparameters({"patient": "Jane Doe"})
    fit(model, GraphCallback(dirpath="run"), logger=logger)
    assert ("Jane Doe" in Path("run/step=0/capture.json").read_text()) == logger


def test_a_record_with_plain_keys_and_no_secret_sounding_names_shows_only_real_changes():
    net = nn.Linear(4, 1)
    net.config = {"secret_dim": 8, "use_auth": True, "sort_key": "len", "net": {"secret_dim": 2}, **USERS}
    new = capture_of(net)
    released = {"config.users.alice smith": 1, "config.users.db.corp.internal": 2, "config.users.first.city": "Oslo"}

    def with_config(entries):
        settings = replace(new.model.settings, hyperparameters=tuple(entries.items()))
        return replace(new, model=replace(new.model, settings=settings))

    assert diff(with_config(released), new).settings == ()
    changes = diff(with_config(released | {"config.users.alice smith": 5, "config.secret_dim": 4}), new).settings
    assert {(change.before, change.after) for change in changes} == {(5, 1), (4, 8)}
    assert "alice" not in str(changes)


def test_hyperparameters_that_are_not_logged_are_private():
    assert stored(logged=False, name="mnist", lr=0.1) == {"name": text_digest("mnist"), "lr": 0.1}


@pytest.mark.parametrize("name", PRIVATE)
def test_a_change_of_a_private_text_still_shows(name):
    other = eval(repr(PRIVATE[name]).replace("PRIVATE'", "OTHER'").replace("PRIVATE29", "A").replace("PRIVATE '", "B'"))
    changes = diff(watched(PRIVATE, "a"), watched(PRIVATE | {name: other}, "b")).settings
    assert [change for change in changes if change.subject.startswith(f"config.{name}")]


def test_a_record_that_kept_its_texts_equals_one_with_their_digests(monkeypatch, cli):
    with monkeypatch.context() as patch:  # as the releases stored them
        for conceal in ("text_digest", "safe_name", "with_private_keys"):
            patch.setattr(f"lightning_graphviz.capture.settings.plain.{conceal}", lambda text, *_: text)
        old = watched(PRIVATE, "logs/old")
    assert "PRIVATE" in str(old.model.settings)
    assert diff(old, watched(PRIVATE, "logs/new")).settings == ()
    assert cli("runs", "logs", "--settings").status == 0
    assert "PRIVATE" not in str(diff(old, watched(PRIVATE | {"dbpass": "other"}, "changed")))


def test_what_belongs_to_one_run_is_left_out():
    assert stored(output_dir="a", run_name="b", local_rank=1, ckpt_path="c", device="cpu", lr=0.1) == {"lr": 0.1}


def test_only_plain_data_is_kept():
    @dataclass
    class Part:
        size: int = 3

    loop = {}
    loop["loop"] = loop
    config = {"tensor": torch.ones(1), "layer": nn.ReLU(), "function": print, "huge": 10**30, "loop": loop}
    config |= {
        "rate": np.float32(0.5),
        "most": float("inf"),
        "sizes": [1, 2],
        "part": Part(),
        "args": Namespace(a=None),
    }
    assert stored(**config) == {"rate": 0.5, "most": "inf", "sizes": (1, 2), "part.size": 3, "args.a": None}


def test_sizes_are_bounded_and_a_change_still_shows():
    a, b = (stored(text="word " * 300 + end, items=[*range(999), end], book="word " * 10**6) for end in "ab")
    assert a.keys() == {"text", "items"}
    assert all(len(a[name]) <= 120 and a[name] != b[name] for name in a)
    assert len(stored(**{f"entry{n}": n for n in range(5000)})) == 500


def test_no_code_of_the_users_runs():
    calls = []

    class Loud:
        def __getattr__(self, name):
            calls.append(name)
            raise AttributeError(name)

        def __repr__(self):
            calls.append("repr")
            return "loud"

    class Layer(nn.Linear):
        @property
        def rate(self):
            calls.append("rate")

    net = Layer(4, 1)
    net.thing, net.config = Loud(), {"thing": Loud()}
    assert flat_settings(capture_of(net))["Layer in_features"] == 4
    assert calls == []


def test_equal_layers_share_their_record():
    settings = capture_of(mlp(*[4] * 200)).model.settings
    assert len(settings.modules) == 2
    assert len(json.encode(settings)) < 2000


def test_a_setting_of_a_missing_module_is_refused():
    capture = capture_of(mlp())
    replace(capture, model=replace(capture.model, modules=())).save("damaged.json")
    with pytest.raises(GraphError, match="a setting refers to a module"):
        load("damaged.json")


@pytest.mark.parametrize(
    ("loop", "own"),
    [
        (loops.lightning, {"precision": "32-true", "accumulate_grad_batches": 2, "Adam scheduler": None}),
        (loops.plain, {"Adam lr": 0.01}),
        (loops.fabric, {"precision": "32-true"}),
        (
            loops.transformers,
            {"bf16": False, "gradient_accumulation_steps": 2, "max_grad_norm": 1.0, "Adam scheduler": "LambdaLR"},
        ),
    ],
)
def test_every_loop_records(loop, own, tmp_path):
    loop(loops.Job(accumulate=2, batches=4, options={}), str(tmp_path))
    expected = {"Adam lr": 0.01, "body.* Dropout p": 0.1, "in eval mode": None} | own
    assert flat_settings(load(tmp_path)).items() >= expected.items()


def test_a_transformers_config_is_read_once_and_saving_does_not_change_it(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    net = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
    ids = torch.zeros(1, 3, dtype=torch.long)
    before = trace(net(ids).logits, net).model.settings
    assert [entry for entry in before.hyperparameters if entry[0].endswith(".hidden_size")] == [
        ("config.hidden_size", 8)
    ]
    net.save_pretrained(tmp_path)
    assert trace(net(ids).logits, net).model.settings == before


def test_a_rank_is_left_out_only_if_it_is_that_of_the_process():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert (stored(rank=0, lr=0.1), stored(rank=8)) == ({"lr": 0.1}, {"rank": 8})
    finally:
        torch.distributed.destroy_process_group()
