"""Two real processes on gloo, over loopback."""

import json
import os
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import loops
import pytest
import pytorch_lightning as pl
import torch
from accelerate.state import AcceleratorState
from helpers import (
    QUIET,
    Lit,
    Stack,
    adam,
    captured,
    data,
    files_in,
    gan,
    in_child,
    mlp,
    op_names,
    recorded,
    regress,
    update,
)
from loops import Job, event_tags
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch import distributed, nn
from torch.nn import functional as F
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from two_ranks import meeting_point, on_two_ranks

from lightning_graphviz import GraphCallback, TransformersCallback, load, watch
from lightning_graphviz.cli import main

needs_fsdp2 = pytest.mark.skipif(not hasattr(pl.strategies, "ModelParallelStrategy"), reason="Lightning has no FSDP2")


@pytest.fixture(autouse=True)
def accelerate_starts_afresh():
    """A rank would inherit what an earlier test has found out: that it is alone."""
    AcceleratorState._reset_state(reset_partial_state=True)


def state_of(model):
    tensors = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
    return [*(tensor.tolist() for tensor in tensors), torch.get_rng_state().tolist()]


class Model(pl.LightningModule):
    def __init__(self, scenario, sharded=False):
        super().__init__()
        torch.manual_seed(0)
        self.scenario, self.sharded = scenario, sharded
        self.net = nn.Sequential(nn.Dropout(0.1), Stack(3))
        if scenario == "unused":
            self.spare = mlp()

    def configure_model(self):
        if self.sharded:
            try:
                from torch.distributed.fsdp import fully_shard
            except ImportError:
                from torch.distributed._composable.fsdp import fully_shard

            for part in (*self.net[1].layers, self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        torch.manual_seed(1)

    def training_step(self, batch):
        loss = regress(self, *batch)
        if self.scenario == "odd" and self.global_rank == 1:
            loss = loss.sqrt()
        return {"name": "text", "count": 3, "plain": batch[0] + 1, "other": loss.exp(), "loss": loss}

    def configure_optimizers(self):
        return adam(self)

    def on_train_end(self):
        Path(f"{self.scenario}-{self.global_rank}.json").write_text(json.dumps(state_of(self)))

    def on_fit_end(self):
        self.trainer.strategy.barrier()


def train(strategy, scenario, *callbacks, model=None, **options):
    sharded = strategy == "fsdp2"
    if sharded:
        strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    options |= {"logger": TensorBoardLogger("logs", name=scenario), "callbacks": [*callbacks], "max_steps": 4}
    trainer = pl.Trainer(
        strategy=strategy, devices=2, enable_checkpointing=scenario != "odd" and not sharded, **options, **QUIET
    )
    trainer.fit(model or Model(scenario, sharded), data())


def assert_as_in_one_process():
    assert all(Path(f"with-{rank}.json").read_text() == Path(f"without-{rank}.json").read_text() for rank in (0, 1))
    capture, alone = load("logs/with"), captured(Model("alone"))
    assert len(list(Path("logs/with").rglob("loss.png"))) == 1
    assert (capture.fingerprint, capture.findings) == (alone.fingerprint, ())
    assert (op_names(capture.graph()), capture.graph().calls) == (op_names(alone.graph()), alone.graph().calls)
    assert all(parameter.gradient is not None for parameter in capture.model.parameters)


STRATEGIES = ["ddp", "ddp_find_unused_parameters_true", pytest.param("fsdp2", marks=needs_fsdp2)]


@pytest.mark.pictures
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_gives_the_one_process_graph_and_the_same_weights(strategy):
    ranks = on_two_ranks(lambda _: (train(strategy, "with", GraphCallback()), train(strategy, "without")))
    assert [rank.warned for rank in ranks] == [[], []]
    assert_as_in_one_process()


def test_spawned_ranks_give_the_one_process_graph_and_the_same_weights(capfd):
    """Spawning takes long, so the run without us is on forks."""
    in_child(lambda: os.environ.update(meeting_point()) or train("ddp_spawn", "with", GraphCallback()))
    assert "GraphWarning" not in "".join(capfd.readouterr())
    on_two_ranks(lambda _: train("ddp", "without"))
    assert_as_in_one_process()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_rank_that_differs_is_found(strategy, capsys):
    ranks = on_two_ranks(lambda _: train(strategy, "odd", GraphCallback(all_ranks=True)))
    assert [rank.warned for rank in ranks] == [[], []]
    assert files_in("logs/odd/version_0/graphs") == ["rank=1", "step=0"]
    assert main(["runs", "logs/odd", "--json"]) == 1
    odd = json.loads(capsys.readouterr().out)["groups"][1]
    assert (odd["runs"], odd["diff"]["changes"][0]["message"]) == (["version_0 rank 1"], "loss: Sqrt added")


def gradients(capture):
    return {parameter.name: parameter.gradient for parameter in capture.model.parameters}


@needs_fsdp2
def test_under_fsdp2_gradients_have_their_one_process_size():
    """Without the sampler both ranks have the same batch."""
    on_two_ranks(lambda _: train("fsdp2", "same", GraphCallback(), use_distributed_sampler=False))
    assert gradients(load("logs/same")) == pytest.approx(gradients(captured(Model("alone"))), rel=1e-3)


def test_unused_parameters_are_named_before_ddps_own_error():
    first, _ = on_two_ranks(lambda _: train("ddp", "unused", GraphCallback()), fails=True)
    assert "[no-gradient] spare gets no gradient: it never ran" in first.warned[0]
    assert "RuntimeError" in first.error
    assert load("logs/unused").warnings[0].subjects == ("spare",)


def test_ddps_error_in_a_toggled_gan_is_explained_by_the_toggling():
    def step(m, x, _y):
        for optimizer, sign in zip(m.optimizers(), (-1, 1)):
            m.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            m.manual_backward(sign * m.critic(m.generator(x)).square().mean())
            optimizer.step()
            m.untoggle_optimizer(optimizer)

    model = gan()
    model.step = step
    first, second = on_two_ranks(lambda _: train("ddp", "gan", GraphCallback(), model=model), fails=True)
    assert "RuntimeError" in first.error
    (finding,) = load("logs/gan").warnings
    assert (first.warned, second.warned) == (
        [str(finding)],
        [f"On rank 1: {finding}"],
    )  # each rank that DDP fails on says why
    assert (finding.code, finding.subjects) == ("no-gradient", ("critic",))
    assert "toggle_optimizer" in finding.message
    assert "find_unused_parameters" in finding.message
    assert "detach" not in finding.message


def test_strict_stops_every_rank():
    class Witness(pl.Callback):
        def on_exception(self, trainer, module, error):
            trainer.strategy.barrier()  # passes only if every rank has stopped

    recorded(mlp(), torch.ones(1, 4)).save("pinned.json")
    callback = GraphCallback(baseline="pinned.json", strict=True)
    ranks = on_two_ranks(lambda _: train("ddp", "strict", callback, Witness()), fails=True)
    assert all("strict=True" in rank.error.rpartition("Objection")[2] for rank in ranks)


def plain_ddp(job, folder, *, give_wrapper):
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
    net = job.model()
    model, optimizer = nn.parallel.DistributedDataParallel(net), loops.adam(net)
    with job.watch(model if give_wrapper else net, optimizer, folder):
        for index, batch in enumerate(job.data()):
            steps = (index + 1) % job.accumulate == 0
            with nullcontext() if steps else model.no_sync():
                model(*batch).backward()
            if steps:
                optimizer.step()
                optimizer.zero_grad()
    return net


LOOPS = {
    "DDP's wrapper": partial(plain_ddp, give_wrapper=True),
    "the model in DDP": partial(plain_ddp, give_wrapper=False),
    "accelerate": loops.accelerate,
    "fabric": loops.fabric,
    "transformers": loops.transformers,
}
JOBS = {
    "no accumulation": Job(),
    "accumulation": Job(accumulate=2),
    "a flat op": Job(lambda m, x, y: (m.head(m.body(x)).round() - y).square().mean(), accumulate=2),
}


def train_with_and_without(loop):
    """Each rank has its own folder, to show who writes. Gives each rank's warnings."""

    def work(rank):
        states = [state_of(loop(options, f"{name}-{rank}")) for name, options in (("ours", {}), ("without", None))]
        return distributed.get_world_size(), states[0] == states[1], states[0][:-1]

    first, second = on_two_ranks(work)
    assert first.value[:2] == (2, True)
    assert second.value == first.value
    assert not [path for path in Path("ours-1").rglob("*") if path.is_file()]
    return first.warned, second.warned


def assert_same_run(folder, reference, nodes=lambda graph: graph.nodes):
    ours, theirs = load(folder), load(reference)
    assert (ours.fingerprint, ours.findings, ours.limits) == (theirs.fingerprint, theirs.findings, theirs.limits)
    assert (nodes(ours.graph()), ours.graph().calls[1:]) == (nodes(theirs.graph()), theirs.graph().calls[1:])
    assert list(gradients(ours)) == list(gradients(theirs))
    assert files_in(f"{folder}/graphs") == ["step=0"]
    assert files_in(f"{folder}/graphs/step=0") == files_in(f"{reference}/graphs/step=0")
    assert event_tags(folder) == event_tags(reference) != []


@pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_on_two_ranks_gives_what_lightning_gives_on_one(loop, job):
    job = JOBS[job]
    warned = train_with_and_without(lambda ours, folder: LOOPS[loop](replace(job, devices=2, options=ours), folder))
    loops.lightning(replace(job, options={}), "lightning")
    assert_same_run("ours-0", "lightning")
    assert warned == ([str(finding) for finding in load("lightning").warnings], [])
    if loop != "transformers":  # it gives each rank its own rows
        assert gradients(load("ours-0")) == pytest.approx(gradients(load("lightning")), rel=0.02)


@pytest.mark.parametrize("across_devices", [False, True])
def test_a_language_model_that_counts_tokens_gives_its_one_process_graph(across_devices):
    def loop(options, folder):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=20, **sizes))
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (96, 6))]
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "report_to": []}
        counting = {"gradient_accumulation_steps": 2, "average_tokens_across_devices": across_devices}
        arguments = TrainingArguments(folder, num_train_epochs=1, **counting, **quiet)
        callbacks = Job(options=options).callbacks(TransformersCallback)
        Trainer(model, arguments, train_dataset=rows, callbacks=callbacks).train()
        return model

    assert train_with_and_without(loop) == ([], [])
    loop({}, "alone")
    assert op_names(load("ours-0").graph())[-2:] == ["NllLoss", "Div"]
    tokens = [load(folder).graph().nodes[-2].constant for folder in ("ours-0", "alone")]
    assert tokens in ([160 if across_devices else 80, 80], [None, None])  # old torch shows no divisor
    assert_same_run("ours-0", "alone", nodes=lambda graph: graph.nodes[:-2])


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy"])
def test_where_gradients_cannot_be_seen_the_findings_are_silent_and_the_report_says_why(name):
    """Neither runs on a CPU, so a strategy of that name stands in."""
    strategy = type(name, (SingleDeviceStrategy,), {})()
    model = Lit(net=mlp(), spare=mlp(), optimizers=lambda m: torch.optim.SGD([torch.nn.Parameter(torch.ones(9))], 0.1))
    pl.Trainer(strategy=strategy, callbacks=[GraphCallback(strict=True)], max_steps=2).fit(model, data())
    assert load("lightning_logs").findings == ()
    assert "findings about gradients, optimizers and ownership are off" in next(Path().rglob("report.md")).read_text()


def test_a_warning_that_only_rank_1_knows_is_stored_and_fails_the_check(capsys):
    def work(rank):
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(mlp(4, 8, 3))
        with watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1)):
            for step in range(8):
                labels = torch.full((8,), -100 if (rank, step) == (1, 5) else 1)
                update(None, optimizer, F.cross_entropy(model(torch.randn(8, 4)), labels), torch.Tensor.backward)

    first, second = on_two_ranks(work)
    assert (first.warned, len(second.warned)) == ([], 1)
    assert main(["check", "runs"]) == 1
    assert "rank 1\nstep 5: warning [non-finite-loss]" in capsys.readouterr().out


def forgets_ddp(model, x):
    return model.module(x).square().mean()


def keeps_gradients_to_itself(model, x):
    model.require_backward_grad_sync = False  # as `no_sync` does
    return model(x).square().mean()


def resets_a_layer(model, x):
    nn.init.normal_(model.module[0].bias)
    return model(x).square().mean()


@pytest.mark.parametrize(
    ("loss_of", "subjects"),
    [
        (forgets_ddp, [()]),
        (resets_a_layer, [("0.bias",)]),
        (keeps_gradients_to_itself, []),
        (lambda model, x: model(x).square().mean(), []),
    ],
)
def test_weights_that_ddp_should_keep_equal(loss_of, subjects):
    def work(rank):
        torch.distributed.init_process_group("gloo")
        found = []
        for folder in ("first", "second"):  # the store outlives a run
            model = nn.parallel.DistributedDataParallel(mlp())
            torch.manual_seed(rank)
            with watch(model, optimizer := torch.optim.Adam(model.parameters()), folder) as run:
                for _ in range(8):
                    update(None, optimizer, loss_of(model, torch.randn(8, 4)), torch.Tensor.backward)
                torch.distributed.barrier()
            found.append([finding.subjects for finding in run.capture.findings if finding.code == "ranks-disagree"])
        return found

    assert [outcome.value for outcome in on_two_ranks(work)] == [[subjects, subjects]] * 2


@pytest.mark.parametrize("unfreezes", [True, False])
def test_a_weight_that_is_unfrozen_after_the_wrapping_drifts_apart(unfreezes):
    def work(rank):
        torch.distributed.init_process_group("gloo")
        (net := mlp())[0].requires_grad_(False)
        model = nn.parallel.DistributedDataParallel(net)
        torch.manual_seed(rank)
        with watch(model, optimizer := torch.optim.Adam(model.parameters())) as run:
            for step in range(14):
                net[0].requires_grad_(unfreezes and step > 3)
                update(None, optimizer, model(torch.randn(8, 4)).square().mean(), torch.Tensor.backward)
            torch.distributed.barrier()
        return [finding.subjects for finding in run.capture.run_warnings if finding.code == "ranks-disagree"]

    assert [outcome.value for outcome in on_two_ranks(work)] == [[("0",)] * unfreezes] * 2


def test_a_rank_that_is_watched_alone_waits_for_no_other():
    def work(rank):
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(mlp())
        optimizer = torch.optim.Adam(model.parameters())
        with nullcontext() if rank else watch(model, optimizer):
            for _ in range(20):
                update(None, optimizer, model(torch.randn(8, 4)).square().mean(), torch.Tensor.backward)

    assert [outcome.warned for outcome in on_two_ranks(work)] == [[], []]
