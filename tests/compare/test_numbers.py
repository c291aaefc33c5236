"""Where two runs part. Each test trains twins that differ in one thing, and asks what the diff makes of them."""

import copy
import json
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from helpers import Lit, data, fit, mlp, needs_shapes, regress
from loops import LOOPS, Job, lightning, transformers
from msgspec.structs import replace
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import SGD, Adam, AdamW
from torch.utils.checkpoint import checkpoint

from lightning_graphviz import GraphCallback, GraphError, diff, load, watch

pytestmark = pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.ReLU(True), nn.Linear(32, 16)
        self.between = lambda x: x

    def forward(self, x):
        return x + self.down(self.between(self.act(self.up(self.norm(x)))))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(12, 16), nn.BatchNorm1d(16))
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def nothing(*_):
    pass


def train(
    folder,
    *,
    seed=0,
    steps=4,
    build=Classifier,
    edit=nothing,
    optimizer=lambda weights: Adam(weights, 0.01),
    batch=lambda x, y, step: (x, y),
    loss=F.cross_entropy,
    around=nullcontext,
    before_step=nothing,
    after_step=nothing,
    first=nothing,
    rows=64,
    parts=1,
    **options,
):
    torch.manual_seed(seed)
    net, draws = build(), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        edit(net)
    stepper = optimizer(net.parameters())
    with watch(net, stepper, folder, **options):
        first(net)
        for step in range(steps):
            y = torch.randint(10, (rows,), generator=draws)
            x, y = batch(torch.randn(rows, 12, generator=draws) + y[:, None] / 5, y, step)
            stepper.zero_grad()
            for some_x, some_y in zip(x.chunk(parts), y.chunk(parts)):
                with around():
                    value = loss(net(some_x), some_y) / parts
                value.backward()
            before_step(net, stepper, step)
            stepper.step()
            after_step(net, stepper, step)
    return folder


def compared(both=None, **changes):
    return diff(train("a", **(both or {})), train("b", **(both or {}) | changes))


def scaled(name, factor):
    return lambda net: net.get_parameter(name).mul_(factor)


def between(function):
    return lambda net: setattr(net.blocks[2], "between", function)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x, slope):
        context.slope = slope * x
        return x * x

    @staticmethod
    def backward(context, gradient):
        return gradient * context.slope, None


def squared(slope):
    return between(lambda x: Square.apply(x, slope))


def rate_from(first, rate):
    return lambda _, stepper, step: step == first - 1 and stepper.param_groups[0].update(lr=rate)


def with_momentum(net):
    net.stem[1].momentum = 0.5


def with_eps(net):
    net.blocks[1].norm.eps = 0.1


def ignoring_most(x, y, _):
    return x, y.where(torch.arange(len(y)) < 4, -100)


def clip(net, *_):
    nn.utils.clip_grad_norm_(net.parameters(), 0.1)


def halve_one(net, *_):
    net.blocks[3].up.weight.grad.div_(2)


FAULTS = {
    "initialisation": (
        {"edit": scaled("blocks.1.up.weight", 30)},
        "weights",
        "blocks.1.up.weight",
        "30 times as large",
    ),
    "buffer": ({"edit": lambda net: net.stem[1].running_var.add_(1)}, "weights", "stem.1.running_var", "1 → 2"),
    "input's scale": ({"batch": lambda x, y, _: (255 * x, y)}, "batch", "x", "255 times as large"),
    "blank input": ({"batch": lambda x, y, _: (0 * x, y)}, "batch", "x", "with 1 distinct value"),
    "one value": ({"batch": lambda x, y, _: (x + torch.eye(64, 12), y)}, "batch", "x", "differs by"),
    "shuffled labels": ({"batch": lambda x, y, _: (x, y.roll(1))}, "batch", "target", "in another order"),
    "masked labels": ({"batch": ignoring_most}, "batch", "target", "94% negative values, not 0%"),
    "sorted labels": ({"batch": lambda x, y, _: (x, 0 * y)}, "batch", "target", "1 distinct value, not 10"),
    "batch size": ({"rows": 32}, "batch", "x", "(32, 12), not (64, 12)"),
    "layer's setting": (
        {"edit": with_eps},
        "forward",
        "blocks.1.norm",
        "with blocks.1.norm LayerNorm eps: 1e-05 → 0.1",
    ),
    "parent's op": ({"edit": between(lambda x: x.roll(1, 1))}, "forward", "blocks.2", "before blocks.2.down"),
    "loss": (
        {"loss": partial(F.cross_entropy, label_smoothing=0.1)},
        "forward",
        "loss",
        "at the loss (",
    ),
    "clipping": ({"before_step": clip}, "gradient", "head", "times as large"),
    "one gradient": ({"before_step": halve_one}, "gradient", "blocks.3.up.weight", "half as large"),
    "rate": ({"optimizer": partial(Adam, lr=0.02)}, "update", "head", "with Adam lr: 0.01 → 0.02"),
    "rate of 0": ({"optimizer": partial(Adam, lr=0)}, "update", "head", "0.01 → 0."),
    "decay": ({"optimizer": partial(AdamW, lr=0.01, weight_decay=0.1)}, "update", "head", "differs by"),
    "running statistics": ({"edit": with_momentum}, "state", "stem.1.running_mean", "momentum: 0.1 → 0.5"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_thing_to_differ_is_named(fault):
    changes, stage, subject, words = FAULTS[fault]
    result = compared(**changes)
    assert (result.parted.stage, result.parted.step) == (stage, 0), result
    assert subject in result.parted.subjects, result
    assert words in result.parted.message
    assert "The runs part at step 0" in result.headline
    assert diff("b", "a").parted.stage == stage


def test_what_agreed_is_said_and_what_follows_is_not():
    parted = compared(edit=with_eps).parted
    assert parted.subjects == ("blocks.1.norm",)
    assert parted.details.startswith("Its input agrees, and its output differs by ")
    assert parted.details.endswith("The weights, the batch, stem and blocks.0 agree.")


@pytest.mark.parametrize(("slope", "words"), [(1.9, "0.95 times as large"), (-2, "the opposite sign")])
def test_a_wrong_backward_is_blamed_on_its_op(slope, words):
    parted = compared({"edit": squared(2)}, edit=squared(slope)).parted
    assert (parted.stage, parted.subjects) == ("backward", ("blocks.2", "Square"))
    assert words in parted.details
    assert "the forward pass agree" in parted.details


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient / 2


class Branches(nn.Module):
    def __init__(self, skip=lambda x: x, inner=lambda x: x):
        super().__init__()
        self.stem, self.branch, self.skip, self.inner = nn.Linear(12, 10), nn.Linear(10, 10), skip, inner

    def forward(self, x):
        x = self.stem(x)
        return (self.skip(x) + self.branch(self.inner(x))).tanh()


@pytest.mark.parametrize(
    ("old", "new", "lost"), [({}, {"skip": torch.Tensor.detach}, "Add"), ({"inner": Halved.apply}, {}, "Halved")]
)
def test_ops_that_are_left_are_not_blamed_for_one_that_is_gone(old, new, lost):
    parted = diff(train("a", build=partial(Branches, **old)), train("b", build=partial(Branches, **new))).parted
    assert (parted.stage, parted.subjects) == ("backward", ("stem",))
    assert f"Only in the first run does it come through {lost}." in parted.details


class Scores(nn.Module):
    """It hands masked scores to a module, and one tensor to two."""

    def __init__(self):
        super().__init__()
        self.stem, self.left, self.right = nn.Linear(12, 10), nn.Linear(10, 10), nn.Linear(10, 10)
        self.softmax, self.head, self.copy = nn.Softmax(1), nn.ELU(), lambda x: x

    def forward(self, x):
        x = self.stem(x)
        scores = self.left(self.copy(x)).masked_fill(torch.arange(10) > 6, -1e9)
        return self.head(self.softmax(scores) + self.right(x))


def test_huge_scores_hide_nothing_after_them():
    assert compared({"build": Scores}, edit=lambda net: setattr(net.head, "alpha", 2)).parted.subjects == ("head",)


def test_a_copy_for_one_taker_is_not_blamed_for_a_later_fault():
    changes = {"edit": lambda net: setattr(net, "copy", torch.clone), "before_step": clip}
    assert compared({"build": Scores}, **changes).parted.stage == "gradient"


def test_a_change_of_the_graph_is_joined_with_the_place():
    result = compared(edit=lambda net: setattr(net.blocks[2], "act", nn.Tanh()))
    assert result.parted.subjects == ("blocks.2.act",)
    assert result.changes[0].message in result.headline


def test_a_new_module_is_blamed_and_not_the_one_after_it():
    result = compared(edit=lambda net: setattr(net.blocks[2], "between", nn.Dropout(0.5)))
    assert (result.parted.stage, result.parted.subjects) == ("forward", ("blocks.2.between",))


def test_renamed_modules_are_still_compared():
    def stack(*names):
        return lambda: nn.Sequential(
            *(nn.Identity() for _ in names), nn.Linear(12, 8), nn.ELU(len(names) + 1.0), nn.Linear(8, 10)
        )

    parted = compared({"build": stack()}, build=stack("padding")).parted
    assert (parted.stage, parted.subjects) == ("forward", ("2",))


LATER = {
    "data": ({"batch": lambda x, y, step: (x.flip(0) if step >= 9 else x, y)}, "in the loss"),
    "schedule": ({"after_step": rate_from(9, 0.002)}, "in the rate of Adam"),
}


@pytest.mark.parametrize("fault", LATER)
def test_histories_part_at_the_very_step(fault):
    changes, words = LATER[fault]
    parted = compared({"steps": 14}, **changes).parted
    assert (parted.stage, parted.step) == ("later", 9)
    assert words in parted.message
    assert "Up to step 8 they agree" in parted.message


def test_an_update_that_parts_before_the_loss_is_named():
    parted = compared(
        {"steps": 14}, before_step=lambda net, _, step: step == 8 and net.head.weight.grad.mul_(-30)
    ).parted
    assert (parted.stage, parted.step, parted.subjects) == ("later", 8, ("head",))
    assert "in the update of head" in parted.headline


class WithProbe(Classifier):
    def __init__(self):
        super().__init__()
        self.probe = nn.Linear(12, 10)

    def forward(self, x):
        return super().forward(x) + 1e-4 * self.probe(x)


@pytest.mark.parametrize(("steps", "parts"), [(range(20, 60), True), (range(24, 25), False)])
def test_a_module_that_hardly_counts_in_the_loss_parts_if_its_update_stays_far_off(steps, parts):
    def halve(net, _, step):
        if step in steps:
            net.probe.weight.grad.div_(2)

    def optimizer(weights):
        *others, weight, bias = weights
        return SGD([{"params": others}, {"params": [weight, bias], "lr": 1.0}], 1e-4)

    parted = compared({"build": WithProbe, "optimizer": optimizer, "steps": 60}, before_step=halve).parted
    assert (parted and parted.headline) == (
        "The runs part between steps 17 and 24, in the update of probe." if parts else None
    )


def test_the_updates_of_a_gradient_that_is_only_rounding_do_not_part():
    def shifted():
        shift = nn.Module()
        shift.by = nn.Parameter(torch.full((1,), 0.1))
        shift.forward = lambda x: x + shift.by
        return nn.Sequential(nn.Linear(12, 10), shift)  # which the softmax cancels

    def reversed_later(x, y, step):
        return (x.flip(0), y.flip(0)) if step else (x, y)

    assert compared({"build": shifted, "steps": 100}, batch=reversed_later).parted is None
    assert load("a").history.of_kind("update") != load("b").history.of_kind("update")


def test_a_longer_run_of_the_same_code_agrees():
    result = compared({"build": lambda: nn.Linear(12, 10), "steps": 170}, steps=900)
    assert (result.parted, result.headline) == (None, "The graphs are the same.")
    assert "so does the loss up to step 16" in str(result)


def validation(net):
    with torch.no_grad():
        net.eval()(torch.ones(5, 12))
    net.train()


def checkpointed(reentrant):
    def edit(net):
        for block in net.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=reentrant)

    return edit


ROUNDING = {
    "bfloat16": {"around": partial(torch.autocast, "cpu", torch.bfloat16)},
    "another order of the sum": {"edit": between(lambda x: x * 3 / 7 * 7 / 3)},
    "fused optimizer": {"optimizer": partial(Adam, lr=0.01, foreach=True)},
    "memory format": {"batch": lambda x, y, _: (x.T.contiguous().T, y)},
    "validation first": {"first": validation},
    "checkpointing": {"edit": checkpointed(False)},
    "reentrant checkpointing": {"edit": checkpointed(True)},
    "no following": {"follow": False},
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("change", ROUNDING)
def test_rounding_is_no_difference(change, seed):
    result = compared({"steps": 60, "seed": seed}, **ROUNDING[change])
    assert result.parted is None, result
    assert "the forward pass" in str(result)
    assert "the optimizer's gradient" in str(result)


def test_a_refactoring_that_moves_an_op_out_of_a_module_has_no_effect():
    def moved(net):
        block = net.blocks[2]
        block.act.forward, block.between = lambda x: x.relu().T, lambda x: x.T

    result = compared(edit=moved)
    assert result.parted is None
    assert "at blocks.2.act" in str(result)
    assert "with no effect on the loss or the gradient" in str(result)


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.quantizer, self.head = mlp(12, 8, 8), Quantizer(), nn.Linear(8, 10)

    def forward(self, x):
        return self.head(self.quantizer(self.encoder(x)))


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(F.normalize(torch.randn(4096, 8)))

    def forward(self, x):
        return x + 9 * self.codes[(x @ self.codes.T).argmax(1)]


def test_a_choice_that_rounding_flips_is_no_difference():
    result = compared({"build": Quantized, "rows": 512}, **ROUNDING["bfloat16"])
    assert result.numbers.distances()["quantizer"] > 0.05
    assert result.parted is None


def test_nesterovs_kernels_agree():
    nesterov = partial(SGD, lr=0.01, momentum=0.9, nesterov=True)
    assert compared({"optimizer": nesterov}, optimizer=partial(nesterov, foreach=True)).parted is None


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True) for _ in range(3))
        self.head, self.masks = nn.Linear(12, 10), [-1e9] * 3

    def forward(self, x):
        x = x.view(-1, 3, 4)
        for layer, mask in zip(self.layers, self.masks):
            x = layer(x, torch.full((3, 3), mask).triu(1))
        return self.head(x.flatten(1))


def test_another_attention_kernel_and_another_spelling_of_a_mask_agree():
    both = {"build": Attention, "steps": 20}
    changes = {"around": partial(sdpa_kernel, SDPBackend.MATH), "edit": lambda net: setattr(net, "masks", [-1e4] * 3)}
    assert compared(both, **changes).parted is None


def test_a_lost_mask_is_found_in_its_layer():
    parted = compared({"build": Attention}, edit=lambda net: setattr(net, "masks", [-1e9, 0.0, -1e9])).parted
    assert parted.stage == "forward"
    assert "layers.1" in parted.headline


@pytest.mark.parametrize("seed", range(1, 6))
def test_two_healthy_seeds_give_nothing(seed):
    result = compared(seed=seed)
    assert result.parted is None
    assert "other random draws" in result.headline
    assert not diff("a", "b", numbers=True)


@pytest.mark.parametrize("fault", ["initialisation", "input's scale", "masked labels", "sorted labels", "rate"])
def test_what_is_beyond_chance_is_told_under_other_seeds(fault):
    changes, stage, *_ = FAULTS[fault]
    parted = compared(seed=1, **changes).parted
    assert parted.stage == stage
    assert "beyond chance" in parted.details


def test_dead_units_and_a_lost_schedule_are_told_under_other_seeds():
    parted = compared(seed=1, edit=between(lambda x: 0 * x)).parted
    assert (parted.stage, parted.subjects) == ("forward", ("blocks.2",))
    parted = diff("a", train("c", seed=1, after_step=rate_from(2, 0.001))).parted
    assert (parted.stage, parted.step) == ("later", 2)


def test_rates_that_may_follow_the_loss_are_told_and_are_no_parting_under_other_seeds():
    result = compared({"steps": 14}, seed=1, after_step=rate_from(10, 0.001))
    assert result.parted is None
    assert "The rates differ from step 10 on" in result.headline


def rate_for_each(length):
    return lambda _, stepper, step: stepper.param_groups[0].update(lr=0.01 / (1 + (step + 1) // length))


def test_rounds_of_other_lengths_may_be_chance_and_a_schedule_for_each_step_is_not():
    result = compared({"steps": 14, "after_step": rate_for_each(3)}, seed=1, after_step=rate_for_each(4))
    assert result.parted is None
    assert "The rates differ from step 3 on" in result.headline
    assert diff("a", train("c", seed=1, steps=14, after_step=rate_for_each(1))).parted.step == 1


def test_a_step_that_a_scaler_skipped_is_no_accumulation():
    torch.manual_seed(0)
    net = mlp()
    optimizer, scaler = SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu")
    with watch(net, optimizer, "a"):
        for step, (x, _) in enumerate(data(4)):
            optimizer.zero_grad()
            scaler.scale(net(x).square().mean() * (1 if step else 1e36)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 2**15
    assert load("a").numbers.steps == ()


def test_weights_that_are_edited_between_two_passes_are_not_said_to_agree():
    def sharpness_aware(folder, radius):
        torch.manual_seed(0)
        net = mlp()
        optimizer = SGD(net.parameters(), 0.1)
        with watch(net, optimizer, folder):
            for x, _ in data(2):
                net(x).square().mean().backward()
                net[0].weight.data.add_(radius)
                optimizer.zero_grad()
                net(x).square().mean().backward()
                optimizer.step()
        return folder

    parted = diff(sharpness_aware("a", 0.1), sharpness_aware("b", 0.5)).parted
    assert parted.subjects == ("0",)
    assert parted.details.endswith("or an edit of its weights since the first pass. The earlier passes agree.")


def test_a_blanked_batch_may_be_chance_and_a_loss_of_another_order_is_not():
    assert compared(seed=1, **FAULTS["blank input"][0]).parted is None
    scaled_loss = train("c", seed=1, loss=lambda *pair: 1e4 * F.cross_entropy(*pair))
    assert diff("a", scaled_loss).parted.subjects == ("loss",)


@needs_shapes  # older torch draws its mask in one layout
def test_dropout_in_another_layout_draws_other_masks_and_is_not_blamed():
    def dropping(layout):
        return between(lambda x: F.dropout(layout(x), 0.3))

    result = compared({"edit": dropping(lambda x: x)}, edit=dropping(lambda x: x.T.contiguous().T))
    assert result.parted is None
    assert "other random draws" in result.headline


def spoilt_from(first):
    return lambda x, y, step: (x, (y + 5) % 10 if step >= first else y)


@pytest.mark.parametrize("change", [{"parts": 4}, ROUNDING["bfloat16"]], ids=["accumulation", "bfloat16"])
def test_a_gross_later_fault_is_found_beside(change):
    both = {"build": lambda: mlp(12, 32, 10), "steps": 50}
    parted = compared(both, batch=spoilt_from(40), **change).parted
    assert (parted.stage, parted.step) == ("later", 40)
    assert diff("a", train("c", **both, **change)).parted is None


def test_noise_that_the_step_draws_as_its_target_is_named():
    def denoising(shift):
        return lambda out, _: F.mse_loss(out, torch.randn_like(out).roll(shift, 0))

    assert "Its target differs" in compared({"loss": denoising(0)}, loss=denoising(1)).parted.details


def test_runs_with_no_tensor_in_common_are_no_test():
    first = load(train("a"))
    other = replace(first, run="another", numbers=replace(first.numbers, weights=(), passes=()))
    assert "None of their numbers could be compared" in diff(first, other).headline
    with pytest.raises(GraphError, match="no tensor in common"):
        diff(first, other, numbers=True)


def test_a_checkpoint_that_was_not_loaded_is_no_other_draw():
    def build():
        return mlp(12, 32, 10)

    torch.manual_seed(5)
    saved = build().state_dict()
    assert compared({"build": build}, edit=lambda net: net.load_state_dict(saved)).parted.stage == "weights"


@pytest.mark.parametrize("seed", range(3))
def test_under_another_accumulation_dropout_draws_other_masks_and_a_lost_division_still_shows(seed):
    def build():
        return nn.Sequential(nn.Linear(12, 32), nn.Dropout(0.1), nn.Linear(32, 32), nn.Dropout(0.1), nn.Linear(32, 10))

    both = {"build": build, "seed": seed}
    assert compared(both, parts=2).parted is None
    summed = diff("a", train("c", **both, parts=2, loss=lambda *pair: 2 * F.cross_entropy(*pair))).parted
    assert summed.stage == "gradient"


def test_global_pooling_is_the_same_in_another_memory_format():
    def build(layout=torch.contiguous_format):
        layers = nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 10, 2, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*layers).to(memory_format=layout)

    old, new = train("a", build=build), train("b", build=partial(build, torch.channels_last))
    assert any(node.name.startswith("AsStrided") for node in load(new).graph().nodes)
    assert not diff(old, new, numbers=True)


def test_accumulation_is_said_and_the_optimizers_gradient_is_compared():
    both = {"build": lambda: mlp(12, 32, 10)}
    result = compared(both, parts=4)
    assert result.parted is None
    assert "differ by design, as the step comes after 4 backward passes, not 1" in str(result)
    assert "the optimizer's gradient" in str(result)
    summed = diff("a", train("c", **both, parts=4, loss=lambda *pair: 4 * F.cross_entropy(*pair))).parted
    assert summed.stage == "gradient"
    assert "4 times as large" in summed.details


class Averaged(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Classifier()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def forward(self, x):
        return self.net(x)


def averaging(decay, kinds=("parameters", "buffers")):
    @torch.no_grad()
    def after_step(model, *_):
        for kind in kinds:
            for slow, fast in zip(getattr(model.average, kind)(), getattr(model.net, kind)()):
                slow.copy_(decay * slow + (1 - decay) * fast)

    return after_step


@pytest.mark.parametrize("follow", [True, False])
def test_what_is_written_after_the_step_is_compared(follow):
    both = {"build": Averaged, "after_step": averaging(0.9), "follow": follow}
    parted = compared(both, after_step=averaging(0.9, ["parameters"])).parted
    assert (parted.stage, parted.subjects) == ("state", ("average.stem.1.running_mean", "average.stem.1.running_var"))
    assert diff("a", train("c", **both | {"after_step": averaging(0.99)})).parted.stage == "state"
    assert diff("a", train("d", **both)).parted is None


def test_a_first_step_that_an_error_cut_short_does_not_part_in_its_state():
    train("a", build=Averaged, after_step=averaging(0.9))
    with pytest.raises(ZeroDivisionError):
        train("b", build=Averaged, after_step=lambda *_: 1 / 0)
    assert diff("a", "b").parted is None


def test_a_frozen_weight_of_eight_bits_is_compared():
    def with_table(value):
        table = torch.full((8, 8), value).to(torch.float8_e4m3fn)
        return lambda net: setattr(net, "table", nn.Parameter(table, requires_grad=False))

    assert compared({"edit": with_table(1.0), "strict": True}, edit=with_table(2.0)).parted.subjects == ("table",)


def gan(folder, weight=1, rate=0.01, every=1, penalty_at=None):
    torch.manual_seed(0)
    nets = {"generator": mlp(4, 8, 4), "critic": mlp()}
    for_generator, for_critic = Adam(nets["generator"].parameters()), Adam(nets["critic"].parameters(), rate)
    with watch(nets, [for_generator, for_critic], folder):
        for turn, (x, _) in enumerate(data(8), 1):
            fake = nets["generator"](torch.randn_like(x))
            for_critic.zero_grad()
            (nets["critic"](fake.detach()) - nets["critic"](x)).exp().mean().backward()
            if penalty_at and turn % penalty_at == 0:
                nets["critic"](x).square().sum().backward()
            for_critic.step()
            if turn % every == 0:
                for_generator.zero_grad()
                (weight * nets["critic"](fake).exp().mean()).backward()
                for_generator.step()
    return folder


def test_the_second_loss_of_a_batch_is_compared_after_the_first_step():
    assert diff(gan("a"), gan("b", rate=0.1)).parted.stage == "update"
    parted = diff("a", gan("c", weight=2)).parted
    assert parted.subjects == ("loss",)
    assert "The earlier optimizer steps" in parted.details


def test_a_loss_of_other_batches_is_not_gone_and_a_late_one_is_told():
    result = diff(gan("a"), gan("b", every=5))
    assert [change.message for change in result.changes if change.kind == "loss"] == [
        "generator: in the second run this loss is only in other batches"
    ]
    assert (result.parted.stage, result.parted.subjects) == ("update", ("generator",))
    parted = diff("a", gan("c", penalty_at=6)).parted
    assert (parted.stage, parted.step) == ("later", 10)
    assert parted.details.startswith("Only the second run has it.")


@pytest.mark.parametrize("job", [{}, {"accumulate": 2}, {"precision": "bf16"}, {"precision": "16"}], ids=str)
@pytest.mark.parametrize("loop", [*LOOPS, "lightning"])
def test_every_loop_records_every_stage(loop, job):
    def spoilt(m, x, y):
        return F.mse_loss(m.head(m.body(x).flip(1)), y)

    run = LOOPS.get(loop, lightning)
    for folder, loss in (("a", Job.loss), ("b", Job.loss), ("c", spoilt)):
        run(Job(loss, batches=4, options={}, **job), folder)
    same = diff("a", "b", numbers=True)
    assert same.headline == "The graphs are the same."
    assert (
        "the weights, the batch, the forward pass, the backward pass, the optimizer's gradient and the update"
        in str(same)
    )
    assert "before head" in diff("a", "c").parted.headline


def test_the_training_arguments_of_transformers_are_settings():
    transformers(Job(batches=4, options={}), "a", run_name="private words")
    transformers(Job(batches=4, options={}), "b", lr_scheduler_type="constant", logging_steps=1)
    result = diff("a", "b")
    assert ("lr_scheduler_type", "linear", "constant") in result.settings
    assert not any("logging" in setting.subject or "run_name" in setting.subject for setting in result.settings)
    assert (result.parted.step, result.parted.stage) == (1, "later")
    assert "lr_scheduler_type: " in result.headline


@pytest.mark.parametrize("in_lightning", [True, False])
def test_the_loader_is_named_as_the_cause_of_another_batch(in_lightning):
    for folder, shuffle in (("a", True), ("b", False)):
        torch.manual_seed(0)
        model, loader = Lit(), data(16, shuffle=shuffle)
        if in_lightning:
            fit(model, GraphCallback(dirpath=folder), loader=loader, logger=False)
            continue
        with watch(model, logdir=folder):
            regress(model, *next(iter(loader))).backward()
    assert "in the batch, with shuffle: True → False." in diff("a", "b").headline
    assert {"batch size": 16, "torch": torch.__version__}.items() <= dict(load("a").numbers.conditions).items()


def test_a_parting_counts_only_when_asked(cli):
    result = compared(**FAULTS["input's scale"][0])
    assert result.same
    assert not diff("a", "b", numbers=True).same
    assert (cli("diff", "a", "b").status, cli("diff", "a", "b", "--numbers").status) == (0, 1)
    assert cli("diff", "a", "a", "--numbers").status == 0
    told = json.loads(cli("diff", "a", "b", "--json")[1])["parted"]
    assert told == {"stage": "batch", "step": 0, "subjects": ["x"], "message": result.parted.message}
    assert json.loads(cli("diff", "a", "a", "--json")[1])["parted"] is None


def test_a_record_without_numbers_is_said_to_have_none():
    old = replace(load(train("a")), numbers=None, run="another")
    assert "numbers: not compared, as the first has none stored" in str(diff(old, "a"))
    with pytest.raises(GraphError, match="the first has none stored"):
        diff(old, "a", numbers=True)


def test_a_saved_capture_keeps_the_numbers():
    load(train("a")).save("pinned.json")
    assert diff("pinned.json", train("b", edit=with_eps)).parted.stage == "forward"


@pytest.mark.parametrize("changes", [{"edit": with_eps}, LATER["data"][0]], ids=["first step", "later"])
def test_a_baseline_tells_of_it_and_strict_stops_only_for_numbers(changes, caplog):
    caplog.set_level("INFO")
    train("a", steps=12)
    train("b", steps=12, baseline="a", strict=True, **changes)
    assert caplog.text.count("The runs part at step") == 1
    with pytest.raises(GraphError, match="The runs part at step"):
        train("c", steps=12, baseline="a", strict=True, numbers=True, **changes)
    train("d", steps=12, baseline="a", strict=True, numbers=True)


def test_a_warning_that_still_holds_is_neither_gone_nor_new_between_steps():
    def unused(net):
        net.spare = nn.Linear(2, 2)

    train("a", steps=30, edit=unused, batch=lambda x, y, step: (x / (step != 25), y))
    first, last = "a/graphs/step=0", "a/graphs/step=25"
    assert [finding.code for finding in load(first).warnings] == ["no-gradient"]
    assert (diff(first, last).findings_gone, diff(last, first).findings_new) == ((), ())


def test_the_first_line_tells_of_a_later_warning():
    result = compared({"steps": 30}, batch=lambda x, y, step: (x / (step != 25), y))
    assert result.headline.endswith("Only the second has non-finite-loss at step 25.")
    assert (result.parted.step, [finding.code for finding in result.findings_new]) == (25, ["non-finite-loss"])
