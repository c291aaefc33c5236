"""A classifier that learns well for 150 steps, until one batch comes in other units."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import GraphCallback


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.head = nn.Linear(64, 8)

    def training_step(self, batch):
        x, labels = batch
        return nn.functional.cross_entropy(self.head(self.body(x)), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    def train_dataloader(self):
        labels = torch.randint(8, (300 * 32,))
        x = torch.rand(8, 32)[labels] + 0.5 * torch.randn(len(labels), 32)
        x[150 * 32 : 151 * 32] *= 1000
        return DataLoader(TensorDataset(x, labels), batch_size=32)


if __name__ == "__main__":
    torch.manual_seed(0)
    pl.Trainer(max_epochs=1, callbacks=[GraphCallback()]).fit(Classifier())
