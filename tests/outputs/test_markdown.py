"""Names stay text, for a CommonMark parser and for TensorBoard's."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tensorboard.plugin_util import markdown_to_safe_html

from lightning_graphviz import Capture, Graph, diff
from lightning_graphviz.outputs.diff_report import to_markdown
from lightning_graphviz.outputs.report import report_markdown
from lightning_graphviz.values.nodes import Node
from lightning_graphviz.values.text import markdown

PARSERS = {"CommonMark": MarkdownIt().enable(["table", "strikethrough"]).render, "Text tab": markdown_to_safe_html}
STARTS = ["1) ", "1. ", "12. ", "- ", "+ ", "* ", "    ", "  - ", "=", "---", "___", "# ", "> ", "```", "[a]: ", "<p>"]


def tags(page):
    return re.findall("<[^>]*>", page)


def shown(page):
    return html.unescape(re.sub("<[^>]*>", "", page))


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize("start", STARTS)
def test_a_name_that_starts_like_a_block(start, parser):
    def pages(name):
        old, new = (Graph((Node("leaf"), Node("op", op, (0,))), name) for op in ("SinBackward0", "ExpBackward0"))
        texts = to_markdown(diff(old, new), name), report_markdown(Capture((old,), limits=(name,)))
        return map(PARSERS[parser], texts)

    for page, plain in zip(pages(f"{start}head"), pages("head")):
        assert tags(page) == tags(plain)
        assert shown(page).count(f"{start}head") == shown(plain).count("head") > 1


@pytest.mark.parametrize("parser", PARSERS)
@given(st.lists(st.sampled_from([*STARTS, *"-+=_*1.)a !(|\\&:"]), min_size=1, max_size=4).map("".join))
def test_any_text_stays_text(parser, text):
    for place in ("- {0}\n- b", "a\n{0}\nb", "| {0} |\n|---|\n| {0} |"):
        page = PARSERS[parser](place.format(markdown(text)))
        assert tags(page) == tags(PARSERS[parser](place.format("a")))
        assert text in shown(page)


def test_ordinary_names_are_left_readable():
    assert markdown("0.self_attn.q-proj + 1") == "0.self_attn.q-proj + 1"
