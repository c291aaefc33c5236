"""Each fault is named, and healthy training draws no warning."""

import copy
from pathlib import Path

import pytest
import torch
from helpers import (
    Lit,
    Net,
    Stack,
    adam,
    captured,
    data,
    drawn,
    fit,
    gan,
    mlp,
    needs_shapes,
    op_names,
    regress,
    scaler_plugin,
    svg_boxes,
    update,
)
from msgspec.structs import replace
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_graphviz import GraphCallback, GraphError, check, diff, load, trace
from lightning_graphviz.findings import CODES, judge


def through(middle, **options):
    """An encoder, something done to its output, and a head."""
    return Lit(lambda m, x, y: regress(m, middle(m, m.encoder(x)), y), encoder=mlp(4, 4, 4), net=mlp(), **options)


def zeroed(layer, bias=0.0):
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, bias)
    return layer


def classes(y):
    return (y[:, 0] > 0).long()


def no_grad_step(m, x, y):
    with torch.no_grad():
        x = m.encoder(x)
    return regress(m, x, y)


def replacing(width):
    def optimizers(m):
        optimizer = adam(m)
        m.net[2] = nn.Linear(8, width)
        return optimizer

    return Lit(lambda m, x, y: (m.net(x) - y).abs().mean(), optimizers)


def summing(m, x, y):
    m.total = m.total + (loss := regress(m, x, y))
    return loss


def with_buffer():
    model = Lit(summing)
    model.register_buffer("total", torch.zeros(()))
    return model


def collecting(m, x, y):
    m.losses.append({"loss": regress(m, x, y)})
    return m.losses[-1]["loss"]


def carrying(detach, retain=False):
    def step(m, x, y):
        m.state = m.cell(x, m.state.detach() if detach else m.state)
        loss = regress(m, m.state, y)
        return m.manual_backward(loss, retain_graph=True) if retain else loss

    return Lit(step, manual=retain, cell=nn.GRUCell(4, 4), net=mlp(), state=torch.zeros(8, 4))


def short_stack():
    model = Lit(lambda m, x, y: regress(m, m.layers[1](m.layers[0](x)), y), net=mlp())
    model.layers, model.net = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), mlp()
    return model


FAULTS = {
    "detach": (
        lambda: through(lambda m, h: h.detach()),
        "no-gradient",
        ["encoder"],
        "ran, but its output was cut off after encoder",
    ),
    "NumPy": (
        lambda: through(lambda m, h: torch.tensor(h.tolist())),
        "no-gradient",
        ["encoder"],
        "cut off after encoder",
    ),
    "no_grad": (
        lambda: Lit(no_grad_step, encoder=mlp(4, 4), net=mlp()),
        "no-gradient",
        ["encoder"],
        "ran under no_grad",
    ),
    "dropped result": (
        lambda: through(lambda m, h: (m.side(h), h)[1], side=mlp()),
        "no-gradient",
        ["side"],
        "cut off after side",
    ),
    "never called": (lambda: Lit(net=mlp(), spare=mlp()), "no-gradient", ["spare"], "never ran"),
    "short stack": (short_stack, "no-gradient", ["layers.2"], "never ran"),
    "unused parameter": (
        lambda: Lit(net=mlp(), scale=nn.Parameter(torch.ones(2))),
        "no-gradient",
        ["scale"],
        "no op of the loss",
    ),
    "module left out": (
        lambda: through(lambda m, h: h, optimizers=lambda m: adam(m.net)),
        "not-optimized",
        ["encoder"],
        "no optimizer",
    ),
    "biases left out": (
        lambda: Lit(optimizers=lambda m: torch.optim.SGD([p for p in m.parameters() if p.ndim == 2], 0.1)),
        "not-optimized",
        ["net.0.bias", "net.2.bias"],
        "net.{0,2}.bias",
    ),
    "plain list": (
        lambda: through(lambda m, h: m.extra[0](h), extra=[nn.Linear(4, 4)]),
        "unregistered-parameter",
        [],
        "(4), (4, 4), used by Addmm",
    ),
    "made in forward": (
        lambda: Lit(net=Net(lambda m, x: nn.Linear(4, 1)(m.fc(x)), fc=mlp(4, 4))),
        "unregistered-parameter",
        ["net"],
        "used by Addmm in net",
    ),
    "replaced head": (lambda: replacing(1), "stale-optimizer", ["net.2"], "Adam holds 2 parameters"),
    "resized head": (lambda: replacing(3), "stale-optimizer", ["net.2"], "net.2 is in no optimizer"),
    "round": (lambda: through(lambda m, h: h.round()), "zero-gradient", ["encoder"], "dies at Round"),
    "sign": (lambda: through(lambda m, h: h.sign()), "zero-gradient", ["encoder"], "dies at Sign"),
    "dead ReLU": (
        lambda: Lit(net=nn.Sequential(zeroed(nn.Linear(4, 8), -9), nn.ReLU(), nn.Linear(8, 1))),
        "zero-gradient",
        ["net.0"],
        "dies at Relu in net.1",
    ),
    "times zero": (
        lambda: through(lambda m, h: h + 0 * m.side(h), side=mlp()),
        "zero-gradient",
        ["side"],
        "dies at Mul",
    ),
    "masked log": (
        lambda: through(lambda m, h: m.safe(h), safe=Net(lambda m, h: torch.where(h > 0, h.sqrt(), 0))),
        "non-finite-gradient",
        ["safe", "encoder"],
        "first made by Sqrt in safe",
    ),
    "distance to itself": (
        lambda: through(lambda m, h: h + (h - h.detach()).pow(2).sum().pow(0.5)),
        "non-finite-gradient",
        ["encoder"],
        "first made by Pow",
    ),
    "mse_loss": (
        lambda: Lit(lambda m, x, y: F.mse_loss(m.net(x), y[:, 0])),
        "broadcast-loss",
        [],
        "MseLoss broadcasts (8, 1) against (8) to (8, 8)",
    ),
    "l1_loss": (lambda: Lit(lambda m, x, y: F.l1_loss(m.net(x)[:, 0], y)), "broadcast-loss", [], "(8) against (8, 1)"),
    "by hand": (
        lambda: Lit(lambda m, x, y: ((y[:, 0] - m.net(x)) ** 2).mean()),
        "broadcast-loss",
        [],
        "Sub broadcasts",
    ),
    "softmax": (
        lambda: Lit(lambda m, x, y: F.cross_entropy(m.net(x), classes(y)), net=nn.Sequential(mlp(4, 2), nn.Softmax(1))),
        "double-activation",
        ["net.1"],
        "Softmax in net.1 feeds LogSoftmax",
    ),
    "sigmoid": (
        lambda: Lit(
            lambda m, x, y: F.binary_cross_entropy_with_logits(m.net(x).sigmoid().view(-1), classes(y).float())
        ),
        "double-activation",
        [],
        "Sigmoid feeds BinaryCrossEntropyWithLogits",
    ),
    "buffer": (with_buffer, "graph-leak", ["total"], "about 7 more with each batch"),
    "list": (
        lambda: Lit(collecting, net=mlp(), losses=[]),
        "graph-leak",
        ["losses"],
        "keeps the graphs of earlier batches",
    ),
    "retained state": (lambda: carrying(False, retain=True), "graph-leak", ["state"], "state and through it the loss"),
}
PLANTED_ELSEWHERE = {
    "loss-spike",
    "ranks-disagree",
    "forward-error",
    "batch-mixing",
    "non-finite-loss",
    "gradient-underflow",
    "squashed-logits",
    "stale-gradient",
    "no-update",
    "dead-term",
    "missing-log",
    "eval-mode",
    "trained-target",
}  # these have test files of their own
NEED_SHAPES = {"mse_loss", "l1_loss", "by hand", "dead ReLU"}
CASES = [pytest.param(name, marks=[needs_shapes] * (name in NEED_SHAPES)) for name in FAULTS]


def test_each_code_has_two_planted_faults():
    """Plant them in FAULTS; or in a file of their own, and list the code in PLANTED_ELSEWHERE."""
    planted = [fault[1] for fault in FAULTS.values()]
    assert [code for code in CODES if code not in PLANTED_ELSEWHERE and planted.count(code) < 2] == []


@pytest.mark.parametrize("name", CASES)
@pytest.mark.pictures(png=False)
def test_a_fault_is_named_once_and_marked(name):
    build, code, subjects, words = FAULTS[name]
    capture = captured(build(), max_steps=-1, max_epochs=1)
    (finding,) = capture.warnings
    assert (finding.code, list(finding.subjects)) == (code, subjects)
    assert words in finding.message
    folder = Path("lightning_logs/version_0/checkpoints/graphs/step=0")
    assert f"**warning** `{code}`" in (folder / "report.md").read_text()
    assert code == "graph-leak" or any(f"! {code}" in box for box in svg_boxes((folder / "loss.svg").read_bytes()))


@pytest.mark.parametrize(
    "name",
    [c for c in CASES if c.values[0] not in ("short stack", "times zero") and FAULTS[c.values[0]][1] != "graph-leak"],
)
def test_one_batch_is_enough_under_fast_dev_run(name):
    build, code, _, _ = FAULTS[name]
    (warning,) = fit(build(), fast_dev_run=True).warned
    assert warning.startswith(f"[{code}]")


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", [case for case in CASES if case.values[0] != "retained state"])
def test_check_needs_no_lightning(name):
    build, code, _, _ = FAULTS[name]
    model, batch = build(), next(iter(data()))
    optimizer = model.configure_optimizers()
    assert [finding.code for finding in check(model, lambda: model.step(model, *batch), optimizer)] == [code]
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_state_that_is_not_detached_is_named_before_torchs_error():
    model = carrying(False)
    with pytest.raises(RuntimeError, match=r"second time|inplace"):
        fit(model)
    assert [(f.code, f.subjects) for f in load("lightning_logs").warnings] == [("graph-leak", ("state",))]
    model = carrying(False)
    assert [f.code for f in check(model, lambda: model.step(model, *next(iter(data()))))] == ["graph-leak"]


class LoRA(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(4, width).requires_grad_(False)
        self.a, self.b = nn.Linear(4, 2, bias=False), nn.Linear(2, width, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def teacher(optimizers):
    def step(m, x, y):
        with torch.no_grad():
            goal = m.teacher(x)
            for slow, fast in zip(m.teacher.parameters(), m.net.parameters()):
                slow.lerp_(fast, 0.01)
        return regress(m, x, y) + regress(m, x, goal)

    net = mlp()
    return Lit(step, optimizers, net=net, teacher=copy.deepcopy(net))


def experts(dense):
    def forward(m, x):
        weights = m.gate(x).softmax(1)
        route, out = (x[:, 0] > 0).long(), torch.zeros(len(x), 1)  # experts 2 and 3 are never chosen
        for index, expert in enumerate(m.experts):
            rows = (route == index).nonzero()[:, 0]
            if dense or len(rows):
                out = out.index_add(0, rows, expert(x[rows]) * weights[rows, index, None])
        return out

    return Lit(net=Net(forward, gate=nn.Linear(4, 4), experts=nn.ModuleList(mlp() for _ in range(4))))


def tied():
    net = mlp(4, 4, 4, 1)
    net[2].weight = net[0].weight
    return Lit(net=net)


def penalty(m, x, y):
    x = x.requires_grad_()
    (slope,) = torch.autograd.grad(m.net(x).sum(), x, create_graph=True)
    return regress(m, x, y) + (slope.norm(dim=1) - 1).pow(2).mean()


def pairwise(m, x, y):
    score, truth = m.net(x), y[:, 0]
    ranking = F.softplus(-(score - score.T) * (y - truth).sign()).mean()
    spread = (score - score[:, 0]).pow(2).mean() + (score[:, 0][:, None] - truth).abs().mean()
    return ranking + spread + (-((score - truth) ** 2)).exp().mean()


def by_hand(m, x, y):
    update(m, m.optimizers(), regress(m, m.encoder(x), y))
    for parameter in m.encoder.parameters():
        parameter.data -= 0.1 * parameter.grad


def last_loss(m, x, y):
    m.last = regress(m, x.repeat(m.batch_idx + 1, 1), y.repeat(m.batch_idx + 1, 1))
    return m.last


def warm_up(m):
    optimizer = adam(m)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: float(step > 20))
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def zero_residual():
    norm = nn.BatchNorm1d(4)
    nn.init.zeros_(norm.weight)
    return through(lambda m, h: h + m.branch(h), branch=nn.Sequential(mlp(4, 4), norm))


HEALTHY = {
    "GAN": gan,
    "GAN with five critic steps": lambda: gan(critic_steps=5),
    "GAN whose generator starts late": lambda: gan(critic_steps=1000),
    "LoRA": lambda: Lit(net=nn.Sequential(LoRA(4), LoRA(1))),
    "LoRA with a rate of zero at first": lambda: Lit(optimizers=warm_up, net=LoRA(1)),
    "zero-initialised head": lambda: Lit(net=nn.Sequential(mlp(4, 4, 4), zeroed(nn.Linear(4, 1)))),
    "zero-initialised residual": zero_residual,
    "frozen backbone": lambda: Lit(no_grad_step, encoder=mlp(4, 4).requires_grad_(False), net=mlp()),
    "backbone left out of the optimizer": lambda: Lit(
        no_grad_step, lambda m: adam(m.net), encoder=mlp(4, 4), net=mlp()
    ),
    "EMA teacher": lambda: teacher(lambda m: adam(m.net)),
    "EMA teacher in the optimizer": lambda: teacher(adam),
    "tied weights": tied,
    "experts not routed": lambda: experts(False),
    "experts run on no rows": lambda: experts(True),
    "straight-through": lambda: through(lambda m, h: h + (h.round() - h).detach()),
    "round beside a live path": lambda: through(lambda m, h: h + h.sign()),
    "pairwise losses": lambda: Lit(pairwise),
    "gradient penalty": lambda: Lit(penalty),
    "truncated BPTT": lambda: carrying(True),
    "reentrant checkpointing": lambda: through(
        lambda m, h: checkpoint(m.inner, h, use_reentrant=True), inner=mlp(4, 4)
    ),
    "non-reentrant checkpointing": lambda: through(
        lambda m, h: checkpoint(m.inner, h, use_reentrant=False), inner=mlp(4, 4)
    ),
    "torch.compile with LoRA": lambda: Lit(net=torch.compile(LoRA(1), backend="aot_eager")),
    "attention": lambda: through(lambda m, h: m.attention(h, h, h)[0], attention=nn.MultiheadAttention(4, 2)),
    "bias before BatchNorm": lambda: Lit(net=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))),
    "log_softmax into cross-entropy": lambda: Lit(
        lambda m, x, y: F.cross_entropy(m.net(x).log_softmax(1), classes(y)), net=mlp(4, 2)
    ),
    "updated by hand": lambda: Lit(by_hand, lambda m: adam(m.net), True, encoder=mlp(4, 4), net=mlp()),
    "keeps its last loss": lambda: Lit(last_loss),
    "NaN that is masked again": lambda: through(lambda m, h: torch.where(h > 0, h.relu().sqrt(), 0)),
}
LATER = {
    "head for every fourth batch": lambda: through(
        lambda m, h: h + m.side(h) if m.batch_idx % 4 == 3 else h, side=mlp()
    ),
    "weight that ramps from zero": lambda: through(lambda m, h: h + max(0, m.batch_idx - 5) * m.side(h), side=mlp()),
}


@pytest.mark.parametrize("name", [*HEALTHY, *LATER])
def test_healthy_training_draws_no_warning(name):
    assert (
        fit({**HEALTHY, **LATER}[name](), GraphCallback(strict=True), max_steps=-1, max_epochs=1, logger=False).warned
        == []
    )


@pytest.mark.parametrize("name", HEALTHY)
def test_nor_does_its_first_batch_alone(name):
    assert fit(HEALTHY[name](), GraphCallback(strict=True), fast_dev_run=True).warned == []


@needs_shapes
def test_a_scalers_overflow_is_a_note_but_a_real_nan_is_not():
    (note,) = captured(Lit(), plugins=[scaler_plugin(init_scale=2.0**40)], max_steps=14).findings
    assert (note.code, note.severity) == ("non-finite-gradient", "note")
    model = Lit(lambda m, x, y: (regress(m, x, y) * 0).sqrt())
    (warning,) = captured(model, plugins=[scaler_plugin(init_scale=4)]).findings
    assert (warning.code, warning.severity) == ("non-finite-gradient", "warning")
    assert "first made by Sqrt" in warning.message


def test_a_tiny_gradient_is_not_zero():
    assert not captured(through(lambda m, h: h * 1e-30), max_steps=6).findings


def test_each_fault_is_a_warning_and_one_fault_in_many_blocks_is_one():
    def step(m, x, y):
        return regress(m, m.b(m.a(x)).detach(), y) + m.c(x).detach().sum()

    capture = captured(Lit(step, a=mlp(4, 4), b=mlp(4, 4), c=mlp(), net=mlp()))
    assert [finding.subjects for finding in capture.warnings] == [("a", "b"), ("c",), ("m.c(x).detach().sum()",)]
    assert "cut off after b" in capture.warnings[0].message
    stack = Stack(12)
    for block in stack.layers:
        block.mlp[1] = Net(lambda m, x: x.round())
    (finding,) = captured(Lit(net=stack)).warnings
    assert "net.layers.0–11.norm, net.layers.0–11.mlp.0" in finding.message
    for block in stack.layers:
        block.mlp[1] = Net(lambda m, x: x.detach())
    (finding,) = captured(Lit(net=stack)).warnings
    assert "cut off after net.layers.0–11.mlp.0" in finding.message


def test_a_finding_deep_in_a_stack_is_not_folded_away():
    stack = Stack(40)
    stack.layers[17].mlp[1] = Net(lambda m, x: x.round())
    boxes = svg_boxes(drawn(captured(Lit(net=stack))))
    assert [box.split(" | ")[0] for box in boxes if "! zero-gradient" in box] == ["1 · Net"]


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        ("no-gradient", []),
        (["spare*"], []),
        (["spare_a"], [("spare_b",)]),
        ("spare_a.*", [("spare_b",)]),
        (["net"], [("spare_a", "spare_b")]),
    ],
)
def test_ignore(ignore, left):
    capture = captured(Lit(net=mlp(), spare_a=mlp(), spare_b=mlp()), options={"ignore": ignore})
    assert [finding.subjects for finding in capture.findings] == left


def test_strict_check_and_diff(cli):
    captured(through(lambda m, h: h))
    model = through(lambda m, h: h.detach())
    with pytest.raises(GraphError, match=r"\[no-gradient\] encoder"):
        fit(model, GraphCallback(strict=True), max_steps=100)
    assert model.batch_idx == 11
    runs = ["lightning_logs/version_0", "lightning_logs/version_1"]
    checks = [cli("check", run) for run in runs]
    assert [checked.status for checked in checks] == [0, 1]
    assert "warning [no-gradient] encoder" in checks[1].out
    assert [finding.code for finding in diff(*runs).findings_new] == ["no-gradient"]
    assert [finding.code for finding in diff(*runs[::-1]).findings_gone] == ["no-gradient"]


@pytest.mark.parametrize(("cut", "word"), [(lambda m, h: h.detach(), "detach"), (lambda m, h: h.data, "data")])
def test_the_line_of_a_cut_is_named(cut, word):
    (finding,) = captured(through(cut)).warnings
    assert f"by {word} at tests/findings/test_findings.py:{cut.__code__.co_firstlineno}" in finding.message


def test_it_stops_looking_once_it_is_sure():
    callback, looking = GraphCallback(), []
    fit(Lit(lambda m, x, y: looking.append(callback._monitor.is_attentive) or regress(m, x, y)), callback, max_steps=4)
    assert looking == [True, True, False, False]


def raw(loss):
    return Lit(lambda m, x, y: update(m, m.optimizers(), loss(m, x, y), torch.Tensor.backward), manual=True)


@pytest.mark.parametrize(("hurt", "words"), [(lambda h: (h * 0).sqrt(), "by Sqrt"), (torch.round, "dies at Round")])
def test_a_raw_backward_is_probed_from_its_first_op(hurt, words):
    capture = captured(raw(lambda m, x, y: F.mse_loss(hurt(m.net(x)), y)), max_steps=1)
    assert [words in finding.message for finding in capture.warnings] == [True]
    assert bool(capture.graph().storages) == bool(captured(Lit()).graph().storages)


@pytest.mark.parametrize("announced", [False, True])
def test_the_users_own_scaler_is_known(announced):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)

    def step(m, x, y):
        m.optimizers().zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = regress(m, x, y)
        (m.manual_backward if announced else torch.Tensor.backward)(scaler.scale(loss))
        scaler.step(m.optimizers().optimizer)
        scaler.update()

    capture = captured(Lit(step, manual=True), max_steps=-1, max_epochs=1)
    assert (capture.warnings, op_names(capture.graph())[-1]) == ((), "MseLoss")


class MasterWeights(torch.optim.SGD):
    def __init__(self, model):
        self.pairs = [(p, nn.Parameter(p.detach().clone())) for p in model.parameters()]
        super().__init__([master for _, master in self.pairs], 0.1)

    def step(self, closure):
        closure()
        for parameter, master in self.pairs:
            master.grad, parameter.grad = parameter.grad, None
        super().step()
        for parameter, master in self.pairs:
            parameter.data.copy_(master)


@pytest.mark.parametrize("accumulate", [1, 16])
def test_master_weights_are_no_stale_optimizer(accumulate):
    assert captured(Lit(optimizers=MasterWeights), accumulate_grad_batches=accumulate, max_steps=2).findings == ()


def test_a_module_that_its_own_hook_freezes_is_frozen():
    model = through(lambda m, h: h)
    model.on_train_batch_start = lambda *_: model.encoder.requires_grad_(False) and None
    capture = captured(model)
    assert (capture.findings, capture.model.parameters[0].trainable) == ((), False)


def test_each_loss_has_its_own_gradients_whatever_was_there_before():
    true = []

    def step(m, x, y):
        for loss in (regress(m, x, y), m.net(x).abs().sum()):
            true.append([g.norm().item() for g in torch.autograd.grad(loss, list(m.parameters()), retain_graph=True)])
            m.manual_backward(loss)

    capture = captured(Lit(step, manual=True), limit_train_batches=1, max_epochs=1)
    assert [[gradient.norm for gradient in g.measured.gradients] for g in capture.graphs] == [
        pytest.approx(t) for t in true
    ]


@pytest.mark.parametrize("name", CASES)
def test_a_saved_capture_is_judged_again_alike(name):
    capture = captured(
        FAULTS[name][0](), options={"ignore": ["net.9"]}, max_steps=5, limit_train_batches=5, max_epochs=1
    )
    assert judge(replace(capture, findings=())).findings == capture.findings != ()


@pytest.mark.parametrize("suffix", ["json", "dot"])
def test_the_command_judges_a_trace_or_a_dot_file_and_says_what_it_could_not(suffix, cli):
    net, (x, y) = mlp(4, 2), next(iter(data()))
    trace(F.cross_entropy(net(x).softmax(1), classes(y)), net).save(f"twice.{suffix}")
    trace(F.cross_entropy(net(x), classes(y))).save(f"once.{suffix}")
    status, said, _ = cli("check", f"twice.{suffix}")
    assert status == 1
    assert "warning [double-activation] Softmax feeds LogSoftmax" in said
    assert "Not judged, as this file lacks what is measured in training: non-finite-loss, no-gradient" in said
    assert ("lacks the model: unregistered-parameter" in said) == (suffix == "dot")
    assert cli("check", f"once.{suffix}").status == 0
