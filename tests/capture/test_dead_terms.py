"""Terms that change the loss's value and train nothing, and their healthy lookalikes."""

import inspect

import numpy as np
import pytest
import torch
from helpers import Lit, captured, mlp
from torch.nn import functional as F


def detached(m, x, y):
    made = m.net(x)
    extra = made.detach().square().mean()  # the cut
    return F.mse_loss(made, y) + extra


def by_argmax(m, x, y):
    made = m.net(x)
    chosen = made.argmax(0)  # the cut
    extra = (chosen + 1).float().mean()
    return F.mse_loss(made, y) + 0.1 * extra


def by_item(m, x, y):
    made = m.net(x)
    extra = made.abs().mean().item()  # the cut
    loss = F.mse_loss(made, y)
    loss += extra
    return loss


def by_a_new_tensor(m, x, y):
    made = m.net(x)
    extra = torch.tensor([made.abs().mean(), made.std()]).sum()  # the cut
    return F.mse_loss(made, y) + extra


def by_a_tensor_on_a_device(m, x, y):
    made, device = m.net(x), x.device
    extra = made.abs().mean()
    return F.mse_loss(made, y) + torch.tensor(extra.item(), device=device)  # the cut


def by_a_fresh_leaf(m, x, y):
    made = m.net(x)
    extra = made.abs().mean().detach().requires_grad_()  # the cut
    return F.mse_loss(made, y) + extra


def by_numpy(m, x, y):
    made = m.net(x)
    extra = made.detach().numpy().std()  # the cut
    return F.mse_loss(made, y) + extra


def in_the_returned_dict(m, x, y):
    made = m.net(x)
    extra = np.float64(made.std().item())  # the cut
    return {"loss": F.mse_loss(made, y) + extra, "error": made.detach().mean()}


def in_a_helper(m, x, y):
    def extra(made):
        return made.detach().square().mean()  # the cut

    made = m.net(x)
    return F.mse_loss(made, y) + extra(made) * 10


def without_create_graph(m, x, y):
    score = m.net(x.requires_grad_())
    (slope,) = torch.autograd.grad(score.sum(), x, retain_graph=True)  # the cut
    extra = (slope.norm(dim=1) - 1).square().mean()
    return F.mse_loss(score, y) + 10 * extra


@pytest.mark.parametrize(
    "step",
    [
        detached,
        by_numpy,
        in_the_returned_dict,
        in_a_helper,
        by_a_tensor_on_a_device,
        by_argmax,
        by_item,
        by_a_new_tensor,
        by_a_fresh_leaf,
        without_create_graph,
    ],
)
def test_a_dead_term_is_named_with_the_line_of_its_cut(step):
    lines, first = inspect.getsourcelines(step)
    cut = first + next(index for index, line in enumerate(lines) if "# the cut" in line)
    (finding,) = (finding for finding in captured(Lit(step)).warnings if finding.code == "dead-term")
    assert "The term extra " in str(finding)
    assert finding.source.endswith(f"test_dead_terms.py:{cut}")


def constants(m, x, y):
    return sum([F.mse_loss(m.net(x), y), m.net(x).abs().mean()]) + 1e-8 + torch.tensor(3.0)


def of_the_data_alone(m, x, y):
    entropy = y.var().log()
    return F.mse_loss(m.net(x), y) + entropy


def td_target(m, x, y):
    target = y + 0.9 * m.net(x.roll(1, 0)).detach()
    return F.mse_loss(m.net(x), target) + 0.1 * m.net(x).abs().mean()


def vq_commitment(m, x, y):
    code, book = m.net(x), m.net(x.flip(0))
    commitment, codebook = F.mse_loss(code, book.detach()), F.mse_loss(book, code.detach())
    return F.mse_loss(code + (book - code).detach(), y) + codebook + 0.25 * commitment


def straight_through(m, x, y):
    surrogate = F.mse_loss(m.net(x), y)
    true = F.mse_loss(m.net(x).round(), y)
    return surrogate - surrogate.detach() + true.detach()


def with_create_graph(m, x, y):
    score = m.net(x.requires_grad_())
    (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    return F.mse_loss(score, y) + 10 * (slope.norm(dim=1) - 1).square().mean()


def only_logged(m, x, y):
    made = m.net(x)
    m.log("error", made.detach().abs().mean() + F.mse_loss(made, y))
    return F.mse_loss(made, y)


def weighted_by_a_detached_value(m, x, y):
    made = m.net(x)
    weight = made.abs().mean().detach()
    return weight * F.mse_loss(made, y) + made.abs().mean()


def as_a_tensor(m, x, y):
    made = m.net(x)
    return F.mse_loss(made, y) + torch.as_tensor(made.square().mean()) + 1.0


def with_a_copy_for_logs(m, x, y):
    def criterion(made):
        error, entropy = F.mse_loss(made, y), x.abs().mean()
        return error * 2 + entropy, made.detach().mean()

    return criterion(m.net(x))[0]


def corrected_in_place(m, x, y):
    made = m.net(x)
    surrogate, wrong = F.mse_loss(made, y), (made.sign() != y.sign()).float().mean()
    return surrogate + (wrong - surrogate).detach()


def summed_from_a_zero_leaf(m, x, y):
    made = m.net(x)
    extra = torch.zeros((), requires_grad=True)
    if not m.training:
        extra = made.detach().abs().mean()
    return F.mse_loss(made, y) + extra


HEALTHY = constants, of_the_data_alone, td_target, vq_commitment, straight_through, with_create_graph, only_logged


@pytest.mark.parametrize(
    "step",
    [
        *HEALTHY,
        with_a_copy_for_logs,
        corrected_in_place,
        as_a_tensor,
        weighted_by_a_detached_value,
        summed_from_a_zero_leaf,
    ],
)
def test_a_healthy_loss_has_no_dead_term(step):
    assert not captured(Lit(step, net=mlp(4, 8, 1))).warnings


def test_a_loss_module_that_cuts_its_result_is_named():
    class Dice(torch.nn.Module):
        def forward(self, made, y):
            return 1.5 - (made.argmax(1) * y[:, 0]).mean()

    def step(m, x, y):
        made = m.net(x)
        return F.mse_loss(made[:, :1], y) + m.dice(made, y) + m.head(made).square().mean()

    (finding,) = captured(Lit(step, net=mlp(4, 2), dice=Dice(), head=mlp(2, 1))).warnings
    assert (finding.code, finding.subjects) == ("dead-term", ("dice",))
    assert "by argmax()" in finding.message
