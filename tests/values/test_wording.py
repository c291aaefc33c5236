"""Paths and lists, as messages tell them."""

import pytest

from lightning_graphviz.values import paths
from lightning_graphviz.values.text import listing


@pytest.mark.parametrize(
    ("path", "is_within"), [("layers.1", True), ("layers.1.mlp", True), ("layers.10", False), ("layers", False)]
)
def test_a_path_is_within_another_by_whole_names(path, is_within):
    assert paths.within(path, "layers.1") == is_within


@pytest.mark.parametrize(("words", "text"), [("abcd", "a, b, c, d"), ("abcde", "a, b, c and 2 more"), ("aba", "a, b")])
def test_a_list_counts_what_it_leaves_out(words, text):
    assert listing(words) == text
