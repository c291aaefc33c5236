"""A variational autoencoder on noisy waves: its loss has two terms, and only one of them trains the decoder."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import GraphCallback

POINTS, HIDDEN, LATENT = 32, 64, 2


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(POINTS, HIDDEN), nn.ReLU())
        self.mean = nn.Linear(HIDDEN, LATENT)
        self.log_var = nn.Linear(HIDDEN, LATENT)

    def forward(self, wave):
        hidden = self.body(wave)
        return self.mean(hidden), self.log_var(hidden)


class VAE(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()
        self.decoder = nn.Sequential(nn.Linear(LATENT, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, POINTS))

    def forward(self, wave):
        mean, log_var = self.encoder(wave)
        latent = mean + torch.randn_like(mean) * (0.5 * log_var).exp()
        return self.decoder(latent), mean, log_var

    def training_step(self, batch):
        (wave,) = batch
        decoded, mean, log_var = self(wave)
        recon = F.mse_loss(decoded, wave)
        kl = (0.5 * (mean**2 + log_var.exp() - log_var - 1)).mean()
        return recon + 0.1 * kl

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)

    def train_dataloader(self):
        angles = 2 * torch.pi * (torch.linspace(0, 1, POINTS) + torch.rand(128, 1))
        return DataLoader(TensorDataset(angles.sin() + 0.1 * torch.randn_like(angles)), batch_size=16)


if __name__ == "__main__":
    pl.Trainer(max_epochs=1, callbacks=[GraphCallback()]).fit(VAE())
