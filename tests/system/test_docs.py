"""The manual's code runs, and its links lead somewhere."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from helpers import Lit, data, needs_shapes

from lightning_graphviz import GraphCallback
from lightning_graphviz.findings import CODES

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SAMPLES = {name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for name, page in PAGES.items()}


class Model(Lit):
    def forward(self, x):
        return self.net(x)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[needs_shapes] * (n == "findings.md")) for n in PAGES if SAMPLES[n]]
)
@pytest.mark.filterwarnings("error::lightning_graphviz.GraphWarning")
def test_the_samples_run(name, console):
    names = {"model": Model(), "loader": data(), "x": torch.randn(2, 4)}
    for number, sample in enumerate(SAMPLES[name]):
        script = Path(f"sample_{number}.py").absolute()  # `dead-term` reads the source
        script.write_text(sample, encoding="utf-8")
        exec(compile(sample, str(script), "exec"), names)
    for test in [value for key, value in names.items() if key.startswith("test_")] * 2:
        test()
    assert not [line for line in console if "not affected" in line]


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    targets = re.findall(r"\]\(([^)#]+)", PAGES[name].read_text("utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def test_every_option_and_code_is_in_the_manual():
    options, findings = (PAGES[name].read_text("utf-8") for name in ("options.md", "findings.md"))
    assert all(f"`{option}`" in options for option in inspect.signature(GraphCallback).parameters)
    assert all(f"## `{code}`" in findings for code in CODES)
