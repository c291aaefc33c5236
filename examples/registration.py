"""3-D image registration on random volumes: one encoder, a deformable and an affine decoder."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import GraphCallback

FEATURES = 2 + 32 + 64 + 128 + 32 + 32


def blocks(*widths):
    return [
        nn.Sequential(nn.Conv3d(a, b, 3, padding=1), nn.InstanceNorm3d(b), nn.LeakyReLU(inplace=True))
        for a, b in zip(widths, widths[1:])  # noqa: RUF007
    ]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self._conv_blocks = nn.ModuleList(blocks(2, 32, 64, 128, 32, 32))

    def forward(self, pair):
        features = [pair]
        for block in self._conv_blocks:
            features.append(block(features[-1]))
        return torch.cat(features, dim=1)


class SqueezeExcite(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv3d(FEATURES, 18, 1)
        self.conv2 = nn.Conv3d(18, FEATURES, 1)

    def forward(self, x):
        return x * self.conv2(self.conv1(x.mean((2, 3, 4), keepdim=True)).relu()).sigmoid()


class DeformableDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self._se = SqueezeExcite()
        self._convs = nn.Sequential(*blocks(FEATURES, 128, 64, 32, 32, 32), nn.Conv3d(32, 3, 3, padding=1))

    def forward(self, features):
        return self._convs(self._se(features)).sigmoid() * 2


class AffineDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self._conv = nn.Conv3d(FEATURES, 12, 1)
        self._conv.bias.data = torch.eye(3, 4).flatten()

    def forward(self, features):
        return self._conv(features.mean((2, 3, 4), keepdim=True)).view(-1, 3, 4)


class Registration(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.d_decoder, self.a_decoder = Encoder(), DeformableDecoder(), AffineDecoder()

    def forward(self, moving, fixed):
        features = self.encoder(torch.cat([moving, fixed], dim=1))
        spacing, affine = self.d_decoder(features), self.a_decoder(features)
        axes = [step.cumsum(dim) / step.shape[dim] * 2 - 1 for dim, step in zip((4, 3, 2), spacing.split(1, dim=1))]
        warped = F.grid_sample(moving, torch.stack(axes, dim=-1).squeeze(1), align_corners=False)
        grid = F.affine_grid(affine, moving.shape, align_corners=False)
        return F.grid_sample(warped, grid, align_corners=False), spacing, affine

    def training_step(self, batch):
        moving, fixed = batch
        warped, spacing, affine = self(moving, fixed)
        deformation = (spacing - 1).abs().mean()
        affine_drift = (affine - torch.eye(3, 4, device=self.device)).abs().mean()
        penalty = deformation + affine_drift
        mismatch = F.mse_loss(warped, fixed)
        return mismatch + 0.01 * penalty

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-4)

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.rand(3, 1, 4, 8, 8), torch.rand(3, 1, 4, 8, 8)))


if __name__ == "__main__":
    pl.Trainer(max_epochs=1, callbacks=[GraphCallback()]).fit(Registration())
