"""A loss that is a mean over nothing says why, and gives no advice on poles."""

import pytest
import torch
from helpers import Lit, captured, mlp, needs_shapes
from torch.nn import functional as F

pytestmark = needs_shapes
IGNORED, FIRST = torch.full((8,), -100), torch.zeros(8, dtype=torch.long)
WEIGHTS, NONE = torch.tensor([0.0, 1.0, 1.0]), torch.zeros(8, dtype=torch.bool)
ALL_IGNORED, NO_WEIGHT, EMPTY = "Every target is the ignore_index", "class weight of zero", "Its input is empty"


def message(loss):
    capture = captured(Lit(lambda m, x, _: loss(m.net(x)), net=mlp(4, 8, 3)), max_steps=1)
    (finding,) = [finding for finding in capture.findings if finding.code == "non-finite-loss"]
    return finding.message


CAUSES = {
    "ignored": (lambda y: F.cross_entropy(y, IGNORED), f"{ALL_IGNORED}, -100"),
    "own index": (lambda y: F.cross_entropy(y, FIRST, ignore_index=0), f"{ALL_IGNORED}, 0"),
    "pixels": (lambda y: F.cross_entropy(y[:, :, None, None], IGNORED[:, None, None]), ALL_IGNORED),
    "smoothed": (lambda y: F.cross_entropy(y, IGNORED, label_smoothing=0.1), ALL_IGNORED),
    "ignored and weighted": (lambda y: F.cross_entropy(y, IGNORED, WEIGHTS), ALL_IGNORED),
    "one term": (lambda y: y.exp().mean() + 0.1 * F.cross_entropy(y, IGNORED), ALL_IGNORED),
    "counted": (lambda y: F.cross_entropy(y, IGNORED, reduction="sum") / (IGNORED >= 0).sum(), "ignore_index"),
    "masked": (lambda y: (y.sum(1) * NONE).sum() / NONE.sum(), "each is masked"),
    "no weight": (lambda y: F.cross_entropy(y, FIRST, WEIGHTS), NO_WEIGHT),
    "no weight, smoothed": (lambda y: F.cross_entropy(y, FIRST, WEIGHTS, label_smoothing=0.1), NO_WEIGHT),
    "empty": (lambda y: F.cross_entropy(y[:0], FIRST[:0]), f"{EMPTY}, of shape (0, 3)"),
    "empty distance": (lambda y: F.mse_loss(y[:0], torch.zeros(0, 3)), EMPTY),
    "none selected": (lambda y: y[NONE].abs().mean(), EMPTY),
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_cause_is_named(name):
    loss, words = CAUSES[name]
    text = message(loss)
    assert words in text
    assert "clamp" not in text


@pytest.mark.parametrize(
    "harmless",
    [
        lambda y: F.cross_entropy(y, IGNORED, reduction="sum"),
        lambda y: F.cross_entropy(y, IGNORED, reduction="none").mean(),
        lambda y: F.cross_entropy(y, torch.cat([IGNORED[1:], FIRST[:1]])),
        lambda y: y[NONE].sum(),
    ],
)
def test_targets_are_not_blamed_for_another_ops_nan(harmless):
    assert "first made by Log." in message(lambda y: (harmless(y) - 100).log())
