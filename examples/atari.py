"""A policy gradient on random frames: three convolutions and a softmax actor."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import GraphCallback


class Atari(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(
            nn.Conv2d(4, 32, 8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3),
            nn.ReLU(),
        )
        self.actor = nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6), nn.Softmax(dim=1))

    def forward(self, frames):
        return self.actor(self.conv(frames).view(len(frames), -1))

    def training_step(self, batch):
        frames, actions, returns = batch
        return -(self(frames).gather(1, actions).log() * returns).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)

    def train_dataloader(self):
        data = TensorDataset(torch.rand(32, 4, 84, 84), torch.randint(6, (32, 1)), torch.randn(32, 1))
        return DataLoader(data, batch_size=8)


if __name__ == "__main__":
    pl.Trainer(max_epochs=1, callbacks=[GraphCallback()]).fit(Atari())
    print("Open loss.svg in the folder named above, or run: tensorboard --logdir lightning_logs")
