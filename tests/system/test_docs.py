"""The manual's code runs, its commands print what it shows, and its links lead somewhere."""

import inspect
import re
import shlex
from pathlib import Path

import pytest
import torch
from helpers import ROOT, Lit, data, needs_shapes

from lightning_graphviz import GraphCallback
from lightning_graphviz.cli import main
from lightning_graphviz.findings import CODES

PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}


class Model(Lit):
    def forward(self, x):
        return self.net(x)


def samples_in(name):
    """Each block of Python, and each command with its output, as its language and its text."""
    return re.findall(r"```(python|console)\n(.*?)```", PAGES[name].read_text("utf-8"), re.DOTALL)


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[needs_shapes] * (n in ("findings.md", "guide.md"))) for n in PAGES if samples_in(n)]
)
@pytest.mark.filterwarnings("error::lightning_graphviz.GraphWarning")
def test_the_samples_run(name, console, capsys):
    names = {"__name__": __name__, "model": Model(), "loader": data(), "x": torch.randn(2, 4)}
    for number, (language, sample) in enumerate(samples_in(name)):
        if language == "python":
            script = Path(f"sample_{number}.py").absolute()  # `dead-term` reads the source
            script.write_text(sample, encoding="utf-8")
            exec(compile(sample, str(script), "exec"), names)
        else:
            command, _, output = sample.removeprefix("$ lightning-graphviz ").partition("\n")
            capsys.readouterr()
            main(shlex.split(command))
            assert capsys.readouterr().out == output
    for test in [value for key, value in names.items() if key.startswith("test_")] * 2:
        test()
    assert not [line for line in console if "not affected" in line]


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    page, broken = PAGES[name], []
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text("utf-8")):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_in(target)):
            broken.append(link)
    assert broken == []


def test_every_option_and_code_is_in_the_manual():
    options, findings = (PAGES[name].read_text("utf-8") for name in ("options.md", "findings.md"))
    assert all(f"`{option}`" in options for option in inspect.signature(GraphCallback).parameters)
    assert all(f"## `{code}`" in findings for code in CODES)
