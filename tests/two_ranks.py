"""Trains on two real processes. `test_distributed.py` runs it as: two_ranks.py STRATEGY SCENARIO..."""

import json
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
from helpers import QUIET, Stack, adam, data, mlp, regress
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn

from lightning_graphviz import GraphCallback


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

    def training_step(self, batch):
        loss = regress(self, *batch)
        if self.scenario == "odd" and self.global_rank == 1:
            loss = loss.sqrt()
        return {"name": "text", "count": 3, "plain": batch[0] + 1, "other": loss.exp(), "loss": loss}

    def configure_optimizers(self):
        return adam(self)

    def on_train_end(self):
        tensors = (p.to_local() if hasattr(p, "to_local") else p for p in self.parameters())
        state = [*(tensor.tolist() for tensor in tensors), torch.get_rng_state().tolist()]
        Path(f"{self.scenario}-{self.global_rank}.json").write_text(json.dumps(state))

    def on_fit_end(self):
        self.trainer.strategy.barrier()


class Witness(pl.Callback):
    def on_exception(self, trainer, module, error):
        Path(f"error-{trainer.global_rank}.txt").write_text(str(error))
        if "strict" in str(error):
            trainer.strategy.barrier()  # passes only if every rank has stopped


CALLBACKS = {
    "without": list,
    "odd": lambda: [GraphCallback(all_ranks=True)],
    "strict": lambda: [GraphCallback(baseline="pinned.json", strict=True)],
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    name, *scenarios = sys.argv[1:]
    for scenario in scenarios:
        sharded = name == "fsdp2"
        strategy = (
            pl.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1) if sharded else name
        )
        trainer = pl.Trainer(
            strategy=strategy,
            devices=2,
            max_steps=4,
            callbacks=[*CALLBACKS.get(scenario, lambda: [GraphCallback()])(), Witness()],
            logger=TensorBoardLogger("logs", name=scenario),
            enable_checkpointing=scenario != "odd" and not sharded,
            **QUIET,
        )
        trainer.fit(Model(scenario, sharded), data())
