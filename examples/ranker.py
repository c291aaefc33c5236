"""Ranks five items: a sub-network for each pair feeds the scorers of its two items."""

from itertools import combinations

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import GraphCallback

PAIRS = list(combinations(range(5), 2))


class Ranker(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.full_subnets = nn.ModuleList(nn.Linear(5, 1) for _ in PAIRS)
        self.partial_subnets = nn.ModuleList(nn.Linear(4, 1) for _ in range(5))
        self.output_layer = nn.Linear(5, 5)

    def forward(self, items):
        duels = [net(items) for net in self.full_subnets]
        merits = [
            net(torch.cat([duel for duel, pair in zip(duels, PAIRS) if item in pair], dim=1))
            for item, net in enumerate(self.partial_subnets)
        ]
        scores = self.output_layer(torch.cat(merits, dim=1))
        scores = scores - scores.min()
        return scores / scores.max(), torch.cat(duels, dim=1)

    def training_step(self, batch):
        (items,) = batch
        scores, duels = self(items)
        wins = torch.stack([items[:, a] > items[:, b] for a, b in PAIRS], dim=1).float()
        ranks = items.argsort(dim=1).argsort(dim=1) / 4
        return nn.functional.mse_loss(scores, ranks) + nn.functional.binary_cross_entropy_with_logits(duels, wins)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(64, 5)), batch_size=16)


if __name__ == "__main__":
    pl.Trainer(max_epochs=1, callbacks=[GraphCallback()]).fit(Ranker())
