"""A loss's terms: names, weights, values, what each trains, and its share of the gradient."""

import warnings
from contextlib import nullcontext
from itertools import accumulate

import pytest
import torch
from helpers import Lit, Net, captured, data, mlp, needs_constants, needs_shapes, update
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import diff, record, watch


def autoencoder(step, **options):
    return Lit(step, encoder=mlp(4, 3), decoder=mlp(3, 4), head=mlp(3, 1), **options)


def terms_of(model, **options):
    return {term.name: term for term in captured(model, max_steps=1, **options).graphs[0].terms}


def weights(terms):
    return {name: pytest.approx(term.weight) for name, term in terms.items()}


def parts(m, x, y):
    code = m.encoder(x)
    return F.l1_loss(m.decoder(code), x), F.mse_loss(m.head(code), y), code.square().mean()


def by_operators(m, x, y):
    rebuild, predict, shrink = parts(m, x, y)
    return rebuild + predict / 2 - 0.1 * shrink


def in_place(m, x, y):
    rebuild, predict, shrink = parts(m, x, y)
    loss = rebuild.clone()
    loss += 0.5 * predict
    loss -= shrink * 0.1
    return loss


def by_sum_of_a_dict(m, x, y):
    code = m.encoder(x)
    losses = {"rebuild": F.l1_loss(m.decoder(code), x), "predict": F.mse_loss(m.head(code), y)}
    losses["shrink"] = code.square().mean()
    return sum(weight * losses[name] for name, weight in (("rebuild", 1), ("predict", 0.5), ("shrink", -0.1)))


def by_stack(m, x, y):
    rebuild, predict, shrink = parts(m, x, y)
    return torch.stack([2 * rebuild, predict, -0.2 * shrink]).sum() / 2


def by_alpha_and_tensors(m, x, y):
    rebuild, predict, shrink = parts(m, x, y)
    return torch.add(rebuild, predict, alpha=0.5) + torch.tensor(-0.1) * shrink


def by_attributes(m, x, y):
    m.rebuild, m.predict, m.shrink = parts(m, x, y)
    return m.rebuild + 0.5 * (m.predict - 0.2 * m.shrink)


@pytest.mark.parametrize(
    "step", [by_operators, in_place, by_sum_of_a_dict, by_stack, by_alpha_and_tensors, by_attributes]
)
@needs_constants
def test_each_spelling_of_a_sum_gives_the_same_terms(step):
    model = autoencoder(step)
    values = [part.item() for part in parts(model, *next(iter(data())))]
    terms = terms_of(model)
    assert weights(terms) == {"rebuild": 1, "predict": 0.5, "shrink": -0.1}
    assert [terms[name].value for name in ("rebuild", "predict", "shrink")] == pytest.approx(values, rel=1e-5)
    assert terms["rebuild"].trains == ("encoder", "decoder")
    assert terms["predict"].trains == ("encoder", "head")
    assert terms["shrink"].trains == ("encoder",)


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 4}, {"precision": "64-true"}])
@needs_constants
def test_shares_equal_those_of_a_backward_pass_for_each_term(options):
    model = autoencoder(by_operators)
    x, y = next(iter(data()))
    code = model.encoder(x)
    truth = {
        "rebuild": F.l1_loss(model.decoder(code), x),
        "predict": F.mse_loss(model.head(code), y) / 2,
        "shrink": -0.1 * code.square().mean(),
    }
    norms = {name: torch.autograd.grad(term, code, retain_graph=True)[0].norm().item() for name, term in truth.items()}
    terms = terms_of(model, **options)
    assert weights(terms) == {"rebuild": 1, "predict": 0.5, "shrink": -0.1}
    for name, norm in norms.items():
        assert terms[name].share == pytest.approx(norm / sum(norms.values()), rel=1e-4)
        assert terms[name].met_at == "the output of encoder"


@needs_constants
def test_terms_that_meet_only_at_parameters_are_measured_there():
    def step(m, x, y):
        fit = F.mse_loss(m.net(x), y)
        decay = m.net.weight.square().sum()
        return fit + 0.3 * decay

    model = Lit(step, net=nn.Linear(4, 1))
    x, y = next(iter(data()))
    fit = torch.autograd.grad(F.mse_loss(model.net(x), y), model.net.weight)[0].norm().item()
    decay = 0.6 * model.net.weight.norm().item()
    terms = terms_of(model)
    assert terms["decay"].share == pytest.approx(decay / (fit + decay), rel=1e-4)
    assert "net.weight" in terms["decay"].met_at


def test_terms_that_never_meet_have_no_share():
    def step(m, x, y):
        left, right = F.mse_loss(m.a(x), y), F.l1_loss(m.b(x), y)
        return left + right

    assert [term.share for term in terms_of(Lit(step, a=mlp(), b=mlp())).values()] == [None, None]


def test_cross_entropy_with_label_smoothing_is_one_term():
    terms = terms_of(Lit(lambda m, x, y: F.cross_entropy(m.net(x), x.argmax(1), label_smoothing=0.1), net=mlp(4, 4)))
    assert [term.weight for term in terms.values()] == [1]


@needs_constants
def test_the_turns_of_a_loop_are_one_term():
    def step(m, x, y):
        loss = 0
        for turn in range(200):
            x = m.cell(x).tanh()
            drift = F.mse_loss(x[:, :1], y)
            loss = loss + drift
            m.total = (m.total if turn else 0) + drift.item()
        size = x.abs().mean()
        return loss / 200 + size

    model = Lit(step, cell=nn.Linear(4, 4))
    terms = terms_of(model)
    assert weights(terms) == {"drift": 1 / 200, "size": 1}
    assert terms["drift"].value == pytest.approx(model.total, rel=1e-4)


def test_a_term_without_a_variable_is_named_for_its_module_or_op():
    model = Lit(lambda m, x, y: m.huber(m.net(x), y) + F.mse_loss(m.net(x), y), net=mlp(), huber=nn.HuberLoss())
    assert list(terms_of(model)) == ["huber", "MseLoss"]


@needs_constants
def test_a_loss_that_is_a_local_of_a_running_step_has_its_names():
    def step(m, x, y):
        rebuild, predict, shrink = parts(m, x, y)
        update(m, m.optimizers(), rebuild + predict + 3 * shrink)

    assert weights(terms_of(autoencoder(step, manual=True))) == {"rebuild": 1, "predict": 1, "shrink": 3}


@needs_constants
@given(st.lists(st.floats(-100, 100).filter(lambda weight: abs(weight) > 1e-3), min_size=1, max_size=4))
def test_the_terms_add_up_to_the_loss(factors):
    model, x = mlp(4, 5), torch.randn(8, 4)
    with record(model) as recording:
        output = model(x)
        columns = output.square().mean(0)
        named = {"part_0": columns[0], "part_1": columns[1], "part_2": columns[2], "part_3": columns[3]}
        loss = sum(factor * part for factor, part in zip(factors, named.values()))
        terms = recording.trace(loss).terms
    assert [term.name for term in terms] == list(named)[: len(factors)]
    assert [term.weight for term in terms] == pytest.approx(factors, rel=1e-6)
    assert sum(term.weight * term.value for term in terms) == pytest.approx(loss.item(), abs=1e-3)


def test_a_term_keeps_its_value_when_its_caller_adds_to_it_in_place():
    def fit(m, x, y):
        error = F.mse_loss(m.net(x), y) * 2
        m.seen = error.item()
        return error

    def step(m, x, y):
        loss, size = fit(m, x, y), m.net(x).abs().mean()
        loss += size
        return loss

    model = Lit(step)
    error = terms_of(model)["error"]
    assert error.weight * error.value == pytest.approx(model.seen)


def test_no_share_is_measured_where_part_of_a_term_has_already_joined_another():
    def step(m, x, y):
        mean = m.encoder(x)
        spread = m.spread(mean)
        fit, prior = F.mse_loss(mean + spread.exp(), x), (spread - mean.square()).mean()
        return fit + prior

    terms = terms_of(Lit(step, encoder=mlp(4, 4), spread=mlp(4, 4))).values()
    assert {term.met_at for term in terms} == {"the output of spread"}
    assert sum(term.share for term in terms) == pytest.approx(1)


def per_token(m, x, y):
    log_p, mask = m.net(x).log_softmax(1), (x > -1).float()
    policy = -log_p * y
    kl = (-log_p).exp() + log_p - 1
    return policy, kl, mask


def masked(m, x, y):
    policy, kl, mask = per_token(m, x, y)
    return ((policy + 0.04 * kl) * mask).sum() / mask.sum()


def masked_for_each_sample(m, x, y):
    policy, kl, mask = per_token(m, x, y)
    both = policy + 0.04 * kl
    return ((both * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()


def picked(m, x, y):
    policy, kl, mask = per_token(m, x, y)
    return (policy + 0.04 * kl)[mask.bool()].mean()


def by_a_python_count(m, x, y):
    policy, kl, mask = per_token(m, x, y)
    tokens = max(1, int(mask.sum()))
    return (policy + 0.04 * kl).masked_fill(mask == 0, 0).sum() / tokens


def weighted(m, x, y):
    policy, kl, _ = per_token(m, x, y)
    return ((policy + 0.04 * kl) * x.abs()).sum() / x.abs().sum()


def logged_first(m, x, y):
    policy, kl, mask = per_token(m, x, y)
    both = policy + 0.04 * kl
    m.log("mean", both.mean() + both.detach().sum())
    return (both * mask).sum() / mask.sum()


def filled(m, x, y):
    policy, kl, mask = per_token(m, x, y)
    return (policy + 0.04 * kl).masked_fill(mask == 0, 5.0).mean()


def chosen(m, x, y):
    policy, kl, mask = per_token(m, x, y)
    return torch.where(mask == 0, 5.0, policy + 0.04 * kl).mean()


def flat_mean(values, mask, _x):
    return (values * mask).sum() / mask.sum()


@pytest.mark.parametrize(
    ("step", "mean"),
    [
        (masked, flat_mean),
        (picked, flat_mean),
        (logged_first, flat_mean),
        (filled, lambda values, mask, _: (values * mask).mean()),
        (chosen, lambda values, mask, _: (values * mask).mean()),
        (by_a_python_count, flat_mean),
        (masked_for_each_sample, lambda values, mask, _: ((values * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()),
        (weighted, lambda values, _, x: flat_mean(values, x.abs(), x)),
    ],
)
def test_terms_are_found_through_a_masked_or_weighted_mean_and_a_count_is_no_weight(step, mean):
    model, (x, y) = Lit(step, net=mlp(4, 4)), next(iter(data()))
    policy, kl, mask = per_token(model, x, y)
    values = {"policy": mean(policy, mask, x).item(), "kl": mean(kl, mask, x).item()}
    terms = terms_of(model)
    assert weights(terms) == {"policy": 1, "kl": 0.04}
    assert {name: term.value for name, term in terms.items()} == pytest.approx(values, rel=1e-4)


def test_a_running_total_under_a_weight_is_part_of_the_term_that_its_author_named():
    def step(m, x, y):
        routed = torch.zeros(4)
        for layer in range(3):
            routed = routed + m.net(x + layer).softmax(1).sum(0)
        balance = (torch.arange(4.0) * (routed / len(x))).sum()
        fit = F.mse_loss(m.net(x)[:, :1], y)
        return fit + 0.001 * balance

    assert weights(terms_of(Lit(step, net=mlp(4, 4)))) == {"fit": 1, "balance": 0.001}


def test_a_temperature_that_the_model_learns_is_a_weight_though_its_inverse_is_whole():
    def step(m, x, y):
        fit, spread = F.mse_loss(m.net(x), y), m.net(x).std()
        return fit + m.log_alpha.exp().item() * spread

    model = Lit(step)
    model.log_alpha = nn.Parameter(torch.tensor(0.2).log())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # nothing trains the temperature here
        assert weights(terms_of(model)) == pytest.approx({"fit": 1, "spread": 0.2})


def test_a_record_that_took_a_count_for_a_weight_shows_no_changed_weight():
    def step(m, x, y):
        errors = (m.net(x) - y).square().sum()
        return errors / int((x > 0).sum()) + 0.5 * m.net(x).abs().mean()

    new = captured(Lit(step))
    (graph,) = new.graphs
    terms = (replace(graph.terms[0], weight=1 / 15), *graph.terms[1:])
    old = replace(new, graphs=(replace(graph, terms=terms, varying=None),))
    assert (graph.terms[0].weight, diff(old, new).settings, diff(new, old).settings) == (1, (), ())


def test_a_reward_is_part_of_the_one_term_that_it_weighs():
    def step(m, x, y):
        log_p = m.net(x).log_softmax(1)[:, :1]
        return -(log_p * y).mean()

    assert list(terms_of(Lit(step, net=mlp(4, 4)))) != ["log_p"]


@needs_shapes  # such a torch also fails at `as_subclass` beside a mode, so the tape stays off
def test_a_tensor_subclass_has_the_terms_of_a_plain_tensor():
    class Tagged(torch.Tensor):
        pass

    def step(m, x, y):
        guess = m.net(m.wrap(x))
        recon, sparse = (guess - y).square().mean(), guess.abs().mean()
        return recon + 0.1 * sparse

    found = []
    for wrap in (lambda x: x, lambda x: x.as_subclass(Tagged)):
        torch.manual_seed(0)
        model = Lit(step)
        model.wrap = wrap
        found.append({name: (term.weight, term.value) for name, term in terms_of(model).items()})
    assert found[0] == found[1]
    assert list(found[0]) == ["recon", "sparse"]


def test_the_variable_of_a_loop_over_the_terms_names_none():
    def step(m, x, y):
        total = 0
        for each in (F.mse_loss(m.net(x), y), m.net(x).abs().mean()):
            total = total + each
        return total

    assert list(terms_of(Lit(step))) == ["MseLoss", "Abs"]


def peak_bytes(context, train):
    with torch.profiler.profile(profile_memory=True) as profile, context:
        train()
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["several calls", "large logits"])
def test_several_terms_add_little_to_the_peak_of_memory(kind, dtype):
    net = (mlp(*[512] * 6) if kind == "several calls" else mlp(16, 4096)).to(dtype)
    x = torch.randn(8 if kind == "several calls" else 512, net[0].in_features, dtype=dtype)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)

    def train():
        for _ in range(3):
            log_p = net(x).log_softmax(1)
            if kind == "several calls":
                other = F.triplet_margin_loss(net(x + 1), net(x + 2), net(x + 3))
            else:
                other = (log_p.exp() * log_p).mean()
            (F.nll_loss(log_p, torch.arange(len(x))) + other).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert peak_bytes(watch(net, optimizer), train) <= 1.02 * peak_bytes(nullcontext(), train)


@needs_shapes
def test_cross_entropy_with_label_smoothing_is_one_term_without_the_tape(monkeypatch):
    monkeypatch.setattr("lightning_graphviz.capture.private.mode_would_stop_compiling", lambda: True)
    model = Lit(lambda m, x, y: F.cross_entropy(m.net(x), x.argmax(1), label_smoothing=0.1), net=mlp(4, 4))
    capture = captured(model, max_steps=1)
    assert "can't watch ops" in capture.limits[0]
    assert [term.weight for term in capture.graph().terms] == [1]


def test_a_named_mean_stays_one_term_though_its_formula_has_a_named_tensor():
    def step(m, x, y):
        mean, logvar = m.net(x).chunk(2, 1)
        var = logvar.exp()
        fit = F.mse_loss(mean + logvar, y)
        kl = (mean.pow(2) + var - 1 - logvar).sum(1).mean()
        return fit + 0.01 * kl

    assert list(terms_of(Lit(step, net=mlp(4, 2)))) == ["fit", "kl"]


def test_terms_that_meet_at_several_outputs_of_a_module_name_it_once():
    def step(m, x, y):
        mean, spread = m.encoder(x)
        fit, kl = F.mse_loss(mean + spread, y), (mean.square() + spread.square()).mean()
        return fit + kl

    encoder = Net(lambda m, x: (m.mean(x), m.spread(x)), mean=nn.Linear(4, 1), spread=nn.Linear(4, 1))
    assert {term.met_at for term in terms_of(Lit(step, encoder=encoder)).values()} == {"the outputs of encoder"}
