"""Draws docs/gallery/: the benchmark's models, the examples, a diff and the Autograd tab."""

import logging
import os
import shutil
import sys
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

import pytorch_lightning as pl
import torch
from models import MODELS, llama
from playwright.sync_api import sync_playwright

from lightning_graphviz import GraphCallback, diff, load

ROOT = Path(__file__).resolve().parents[1]
GALLERY = ROOT / "docs" / "gallery"
EXAMPLES = {"atari": "Atari", "ppo": "PPO", "sac": "SAC", "registration": "Registration", "ranker": "Ranker"}
EXAMPLES |= {"vae": "VAE", "broken": "Classifier"}
sys.path += [str(ROOT / "examples"), str(ROOT / "tests" / "support")]


def capture(model, folder="other", steps=1):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = pl.Trainer(callbacks=[GraphCallback()], max_steps=steps, default_root_dir=folder, **quiet)
    trainer.fit(model)
    return load(trainer.log_dir)


def draw_models():
    builders = {**MODELS, **{name: getattr(import_module(name), kind) for name, kind in EXAMPLES.items()}}
    for name, build in builders.items():
        torch.manual_seed(0)
        found = capture(build(), steps=9 if name == "sac" else 1)  # its discarded gradient shows in the next batch
        found.save(GALLERY / f"{name}.png", loss="actor" if name == "sac" else None)
        if name == "atari":
            for color in ("gradient", "memory"):
                found.save(GALLERY / f"{name}-{color}.png", color=color)


def draw_spike():
    torch.manual_seed(0)
    callback = GraphCallback(dirpath="spike")
    pl.Trainer(callbacks=[callback], max_epochs=1, enable_progress_bar=False).fit(import_module("spike").Classifier())
    callback.capture.save(GALLERY / "spike.png")


def draw_parting():
    example = import_module("lost_mask")
    example.train("last_week")
    example.train("today", unmasked=[2])
    diff("last_week", "today").save(GALLERY / "parting.png")


def draw_late_nan():
    callback = GraphCallback(dirpath="late")
    pl.Trainer(callbacks=[callback], max_epochs=1, enable_progress_bar=False).fit(import_module("late_nan").Embedder())
    callback.capture.save(GALLERY / "late-nan.png")


def draw_sweep():
    """Five runs of a Llama, of which one has another activation in one block and one has a detach."""
    models = []
    for _ in range(5):
        torch.manual_seed(0)
        models.append(llama(32))
    models[2].net.model.layers[7].mlp.act_fn = torch.nn.ReLU()
    models[4].net.model.layers[20].self_attn.v_proj.register_forward_hook(lambda _, __, output: output.detach())
    captures = [capture(model, "sweep", steps=40) for model in models]
    diff(captures[0], captures[2]).save(GALLERY / "diff.png")
    servers = import_module("servers")
    with sync_playwright() as playwright, servers.tensorboard("sweep/lightning_logs") as url:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        with servers.opened(browser, f"{url}#lightning_graphviz") as page:
            frame = page.frame_locator("iframe")
            frame.locator(".card.warning").click()
            frame.locator(".selected").wait_for()
            frame.locator('[aria-label="q_proj · Linear"]').last.click()
            page.mouse.wheel(0, -24)
            page.wait_for_timeout(300)
            page.screenshot(path=GALLERY / "tab.png")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        draw_models()
        draw_late_nan()
        draw_spike()
        draw_parting()
        draw_sweep()
