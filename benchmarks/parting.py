"""Plants one fault in each stage of the real projects' models, and counts how often a diff names its place.

`python benchmarks/parting.py [SEED] [PATTERN]`, with the packages of tests/system/real_projects/requirements.txt.
"""

import contextlib
import io
import logging
import random
import re
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import lightning.pytorch
import pytorch_lightning
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_graphviz import GraphCallback, diff, load
from lightning_graphviz.monitor.publisher import Publisher
from lightning_graphviz.values import paths

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "system"))
from real_projects.cases import PACKAGES
from real_projects.runs import run

LATER = 4  # the step of a later fault


class Change(lightning.pytorch.Callback, pytorch_lightning.Callback):
    """Comes before our callback. `place` is a module, a parameter or a buffer."""

    stage = ""

    def __init__(self, place=""):
        self.place, self.has_fired = place, False

    def __deepcopy__(self, _):
        return self  # some packages train a copy of their model, with its callbacks

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= bool(self.stage) and trainer.global_step > (LATER + 1) * (self.stage == "later") + 1

    def is_named_by(self, parted):
        return parted.stage == self.stage and any(paths.within(self.place, one) for one in parted.subjects)


class Weights(Change):
    stage = "weights"

    def on_train_start(self, trainer, model):
        self.has_fired = True
        model.get_parameter(self.place).data.mul_(1.1).add_(0.01)


class Batch(Change):
    stage = "batch"

    def on_train_batch_start(self, trainer, model, batch, *_):
        for tensor in torch.utils._pytree.tree_leaves(batch):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and tensor.frac().any():
                self.has_fired = True
                tensor.mul_(1.1)
                return

    def is_named_by(self, parted):
        return parted.stage == self.stage


def with_first(values, change):
    """Changes the first tensor that has a gradient. None if there is none."""
    if isinstance(values, torch.Tensor):
        return change(values) if values.requires_grad else None
    if type(values) is tuple and values and (first := with_first(values[0], change)) is not None:
        return (first, *values[1:])
    return None


class Forward(Change):
    stage = "forward"

    def on_train_start(self, trainer, model):
        model.get_submodule(self.place).register_forward_hook(lambda _, __, output: with_first(output, self.spoil))

    def spoil(self, tensor):
        self.has_fired |= bool(tensor.any())
        return tensor * 1.1

    def is_named_by(self, parted):
        return parted.stage == self.stage and self.place in parted.subjects


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return 0.8 * gradient


class Backward(Forward):
    stage = "backward"

    def on_train_start(self, trainer, model):
        model.get_submodule(self.place).register_forward_pre_hook(lambda _, inputs: with_first(inputs, self.spoil))

    def spoil(self, tensor):
        result = WrongBackward.apply(tensor)
        result.register_hook(self.note)
        return result

    def note(self, gradient):
        self.has_fired |= gradient is not None and bool(gradient.any())


class Gradient(Change):
    stage = "gradient"

    def on_before_optimizer_step(self, trainer, model, *_):
        self.has_fired = True
        model.get_parameter(self.place).grad.mul_(0.7)


class Update(Change):
    stage = "update"

    def on_train_start(self, trainer, model):
        weight = model.get_parameter(self.place)
        first = weight.detach().clone()

        def halve(*_):
            self.has_fired |= trainer.global_step == 0 and not torch.equal(first, weight)
            weight.data.lerp_(first, 0.5)

        trainer.optimizers[0].register_step_post_hook(halve)


class State(Change):
    stage = "state"

    def on_train_batch_end(self, trainer, model, *rest):
        self.has_fired = True
        model.get_buffer(self.place).data.mul_(1.1).add_(0.01)
        super().on_train_batch_end(trainer, model, *rest)


class Later(Change):
    stage = "later"

    def on_before_optimizer_step(self, trainer, model, *_):
        if trainer.global_step == LATER - 1:
            self.has_fired = True
            for weight in filter(torch.is_floating_point, model.parameters()):
                weight.data.mul_(0.8)

    def is_named_by(self, parted):
        return parted.stage == self.stage and parted.step in (LATER - 1, LATER)


class InBfloat16(Change):
    def on_train_batch_start(self, *_):
        self.autocast = torch.autocast("cpu", torch.bfloat16)
        self.autocast.__enter__()

    def on_before_backward(self, *_):
        self.autocast.__exit__(None, None, None)


@contextlib.contextmanager
def other_kernels():
    torch.set_num_threads(2)
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            yield
    finally:
        torch.set_num_threads(1)


def trained(case, root, *changes, seed=0):
    """The run's folder."""
    changed = replace(case, train=lambda callbacks, seed: case.train([*changes, *callbacks], seed))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return run(changed, Path(tempfile.mkdtemp(dir=root)), seed=seed, watched=True).folder


class Buffers(Change):
    def on_train_start(self, trainer, model):
        self.names = [name for name, one in model.named_buffers() if one.is_floating_point() and one.numel()]


def faults_for(capture, buffers, draws):
    largest = max(one.gradient or 0 for one in capture.model.parameters)
    weights = [one.name for one in capture.model.parameters if (one.gradient or 0) > 1e-6 * largest]  # not noise
    modules = sorted({call.path for call in capture.graphs[0].calls[1:]})
    kinds = {Weights: weights, Batch: [""], Forward: modules, Backward: modules, Gradient: weights, Update: weights}
    return [kind(draws.choice(places)) for kind, places in (kinds | {State: buffers, Later: [""]}).items() if places]


def try_case(case, root, seed, counts):
    def count(kind, is_right, text):
        counts[kind, is_right] += 1
        if not is_right:
            print(f"{case.name}, {kind}: {text}", flush=True)

    base = trained(case, root, buffers := Buffers(), seed=seed)
    with other_kernels():
        healthy = {"other kernels": trained(case, root, seed=seed)}
    healthy["other seeds"] = trained(case, root, seed=seed + 1)
    try:
        healthy["bfloat16"] = trained(case, root, InBfloat16(), seed=seed)
    except (RuntimeError, TypeError, ValueError):  # not every model can run in it
        torch.set_autocast_enabled("cpu", False)
    for kind, folder in healthy.items():
        parted = diff(base, folder).parted
        count(kind, parted is None, parted)
    for fault in faults_for(load(base), buffers.names, random.Random(f"{seed} {case.name}")):
        parted = diff(base, trained(case, root, fault, seed=seed)).parted
        if fault.has_fired:
            count(fault.stage, parted is not None and fault.is_named_by(parted), f"{fault.place}: {parted}")


def main(seed="0", pattern=""):
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    Publisher.draws_pictures = False
    counts = Counter()
    for package, cases in PACKAGES.items():
        for case in cases:
            if case.callback is GraphCallback and re.search(pattern, f"{package} {case.name}"):
                with tempfile.TemporaryDirectory() as root:
                    try_case(case, root, int(seed), counts)
    print("\n| pairs | right | of |\n|---|---|---|")
    for kind in dict.fromkeys(kind for kind, _ in counts):
        print(f"| {kind} | {counts[kind, True]} | {counts[kind, True] + counts[kind, False]} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
