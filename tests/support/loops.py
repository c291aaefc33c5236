"""One job, trained under each kind of loop. A job is a `Net` whose forward gives the loss, or a GAN."""

import os
from contextlib import nullcontext
from dataclasses import dataclass

import lightning_fabric
import pytorch_lightning as pl
import torch
from helpers import QUIET, Net, data, mlp
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional as F

import lightning_graphviz
from lightning_graphviz import GraphCallback, watch


@dataclass
class Job:
    loss: object = lambda m, x, y: F.mse_loss(m.head(m.body(x)), y)
    accumulate: int = 1
    precision: str = "32"  # or "bf16" or "16", which has a scaler
    batches: int = 16
    devices: int = 1
    options: dict | None = None  # ours; None trains without us

    def model(self):
        torch.manual_seed(0)
        return Net(self.loss, body=nn.Sequential(mlp(4, 8, 4), nn.Dropout(0.1)), head=mlp())

    def data(self):
        return data(rows=8 * self.batches)

    def scaler(self):
        return torch.amp.GradScaler("cpu", init_scale=256, enabled=self.precision == "16")

    def autocast(self):
        dtype = torch.float16 if self.precision == "16" else torch.bfloat16
        return torch.autocast("cpu", dtype, enabled=self.precision != "32")

    def plugins(self, package):
        scaler = self.scaler() if self.precision == "16" else None
        return (
            None
            if self.precision == "32"
            else [package.plugins.MixedPrecision(f"{self.precision}-mixed", "cpu", scaler)]
        )

    def callbacks(self, kind=GraphCallback):
        return [] if self.options is None else [kind(**self.options)]

    def watch(self, model, optimizers, folder):
        return nullcontext() if self.options is None else watch(model, optimizers, logdir=folder, **self.options)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def event_tags(folder):
    tags = EventAccumulator(folder).Reload().Tags()["tensors"]
    return sorted(tag.partition("/fit=")[0] for tag in tags if "autograd" in tag)


def lightning(job, folder):
    net = job.model()

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = net.body, net.head

        def training_step(self, batch):
            return job.loss(self, *batch)

        def configure_optimizers(self):
            return adam(self)

    logger = pl.loggers.TensorBoardLogger(folder, name="", version="")
    options = {"accumulate_grad_batches": job.accumulate, "plugins": job.plugins(pl), "enable_checkpointing": False}
    pl.Trainer(callbacks=job.callbacks(), logger=logger, max_epochs=1, **options, **QUIET).fit(Module(), job.data())
    return net


def plain(job, folder):
    model, scaler = job.model(), job.scaler()
    optimizer = adam(model)
    with job.watch(model, None, folder):
        for index, batch in enumerate(job.data()):
            with job.autocast():
                loss = model(*batch)
            scaler.scale(loss).backward()
            if (index + 1) % job.accumulate == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    return model


def accelerate(job, folder):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=job.devices == 1)
    precision = "bf16" if job.precision == "bf16" else "no"
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=job.accumulate, mixed_precision=precision)
    net = job.model()
    model, optimizer = accelerator.prepare(net, adam(net))
    with job.watch(model, optimizer, folder):
        for batch in job.data():
            with accelerator.accumulate(model):
                accelerator.backward(model(*batch))
                optimizer.step()
                optimizer.zero_grad()
    return net


def fabric(job, folder):
    logger = lightning_fabric.loggers.TensorBoardLogger(folder, name="", version="")
    options = {"plugins": job.plugins(lightning_fabric), "devices": job.devices, "accelerator": "cpu"}
    fabric = lightning_fabric.Fabric(callbacks=job.callbacks(), loggers=logger, **options)
    fabric.launch()
    net = job.model()
    model, optimizer = fabric.setup(net, adam(net))
    for index, batch in enumerate(job.data()):
        fabric.backward(model(*batch))
        if (index + 1) % job.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return net


def transformers(job, folder, **arguments):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    AcceleratorState._reset_state(reset_partial_state=job.devices == 1)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # Transformers 4 leaves the last Trainer's there
    net = job.model()
    net.forward = lambda x, y: {"loss": job.loss(net, x, y)}
    arguments = TrainingArguments(
        folder,
        **{"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "num_train_epochs": 1}
        | {
            "gradient_accumulation_steps": job.accumulate,
            "bf16": job.precision == "bf16",
            "remove_unused_columns": False,
        }
        | arguments,
    )
    rows = [{"x": x, "y": y} for x, y in job.data().dataset]
    callbacks = job.callbacks(lightning_graphviz.TransformersCallback)
    Trainer(net, arguments, train_dataset=rows, optimizers=(adam(net), None), callbacks=callbacks).train()
    return net


LOOPS = {"plain": plain, "accelerate": accelerate, "fabric": fabric, "transformers": transformers}
