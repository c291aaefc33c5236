"""A model that trains well for 203 steps, until one sample in a batch is all zeros."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import GraphCallback


class UnitLength(nn.Module):
    def forward(self, x):
        length = x.pow(2).sum(dim=1, keepdim=True).sqrt()  # its slope at zero is infinite
        return x / (length + 1e-6)


class Embedder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh())
        self.normalize = UnitLength()
        self.head = nn.Linear(16, 2)

    def training_step(self, batch):
        x, labels = batch
        return nn.functional.cross_entropy(self.head(self.normalize(self.encoder(x))), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        x = torch.randn(2400, 8)
        x[203 * 8] = 0
        return DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=8)


if __name__ == "__main__":
    pl.Trainer(max_epochs=1, gradient_clip_val=1.0, callbacks=[GraphCallback()]).fit(Embedder())
