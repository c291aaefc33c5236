"""Ops that torch computes in another way under a dispatch mode have the same bits under the tape."""

from contextlib import nullcontext

import pytest
import torch
from torch import linalg, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from lightning_graphviz import record


def bits(results):
    tensors = (one.to_dense().contiguous() for one in tree_leaves(results) if isinstance(one, torch.Tensor))
    return [repr(one.tolist()) for one in tensors]


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize(
    "function",
    [
        *(linalg.svdvals, linalg.cond, linalg.eigvals, linalg.eigvalsh, linalg.svd, linalg.eigh, linalg.eig),
        lambda matrix: linalg.eigvalsh(matrix, "U"),
        lambda matrix: linalg.matrix_norm(matrix, 2),
        lambda matrix: matrix.norm("nuc"),
        lambda matrix: linalg.svd(matrix, full_matrices=False).S,
    ],
)
def test_a_spectrum_has_the_same_bits_under_the_tape(function, gradients):
    matrix = torch.randn(60, 60, generator=torch.Generator().manual_seed(0), requires_grad=gradients)
    with record(nn.Module()):
        taped = function(matrix)
    assert bits(taped) == bits(function(matrix))


def test_a_checkpointed_ctc_loss_with_lengths_in_tensors_runs_again_as_it_ran():
    def gradient(context):
        logits = torch.linspace(-1, 1, 80).view(8, 2, 5).requires_grad_()
        targets, lengths = torch.tensor([[1, 2], [3, 4]]), (torch.tensor([8, 6]), torch.tensor([2, 1]))
        with context:
            loss = checkpoint(lambda x: F.ctc_loss(x.log_softmax(2), targets, *lengths), logits, use_reentrant=False)
        return torch.autograd.grad(loss, logits)

    assert bits(gradient(record(nn.Module()))) == bits(gradient(nullcontext()))
