"""The benchmarks' full-size models, and the files that other people published, read back by Graphviz itself."""

import csv
import io
import re
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import (
    SHARED,
    drawn,
    mlp,
    recorded,
    svg_text,
)
from models import MODELS
from picture_checks import within_budget
from PIL import Image

from lightning_graphviz import check, diff, load, record, trace
from lightning_graphviz.picture.drawing import Picture
from lightning_graphviz.picture.engine import Engine
from lightning_graphviz.picture.options import PictureOptions
from lightning_graphviz.picture.svg import svg_size


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("resnet-50", ["ResNetBottleNeckLayer ×5", "Conv2d", "NllLoss"]),
        ("gpt2-12", ["GPT2Block ×12", "c_attn", "shared parameter", "NllLoss"]),
        ("llama-32", ["LlamaDecoderLayer ×32", "q_proj · Linear", "NllLoss"]),
        ("lstm-1000", ["LSTMCell ×1000", "Sigmoid", "MseLoss"]),
    ],
)
def test_real_models(name, texts):
    model = MODELS[name]()
    with record(model) as recording:
        loss = model.training_step()
    picture = Picture(recording.trace(loss), PictureOptions(), Engine())
    files = picture.full(["svg", "png"])
    assert within_budget(files["svg"])
    assert [text for text in texts if text not in svg_text(files["svg"])] == []
    assert Image.open(io.BytesIO(files["png"])).size == pytest.approx(svg_size(files["svg"]), abs=3)  # not shrunk
    assert Image.open(io.BytesIO(picture.overview())).width <= 480
    assert re.search(r"×\d+", texts[0])[0] in svg_text(drawn(trace(loss, model)))


@pytest.mark.parametrize("name", ["resnet-50", "gpt2-12", "llama-32", "lstm-1000"])
def test_the_benchmarks_models_are_healthy(name):
    model = MODELS[name]()
    assert check(model, model.training_step, model.configure_optimizers()) == []


FILES = sorted(p.relative_to(SHARED).as_posix() for p in SHARED.glob("*/*.dot") if "other_" not in p.name) or ["none"]


@pytest.mark.parametrize("name", FILES)
def test_a_published_file_loads_draws_and_survives_a_rewrite(name, shared, dot):
    with open(shared / "public" / "SOURCES.tsv") as table:
        leaves = {row["file"]: row["leaves"] for row in csv.DictReader(table, delimiter="\t")}
    capture = load(shared / name)
    assert capture.graph().leaves == int(leaves.get(Path(name).name, (shared / name).read_text().count("lightblue")))
    assert within_budget(drawn(capture))
    subprocess.run([dot, "-Kosage", "-Tcanon", shared / name, "-o", "canon"], check=True)  # dot's layout takes minutes
    assert load("canon") == capture
    capture.save("ours.dot")
    assert not diff("ours.dot", capture)
    assert diff(capture, recorded(mlp(), torch.ones(1, 4)))
