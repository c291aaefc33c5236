"""A classifier with three faults that raise no error. The callback names each."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import GraphCallback


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(20, 64), nn.ReLU())
        self.neck = nn.Sequential(nn.Linear(64, 32), nn.ReLU())
        self.head = nn.Linear(32, 3)

    def training_step(self, batch):
        x, y = batch
        features = self.encoder(x).detach()  # left over from an experiment with a frozen encoder
        probabilities = self.head(self.neck(features)).softmax(dim=1)  # cross_entropy wants logits
        return nn.functional.cross_entropy(probabilities, y)

    def configure_optimizers(self):
        return torch.optim.Adam([*self.encoder.parameters(), *self.neck.parameters()])  # the head came later

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(256, 20), torch.randint(3, (256,))), batch_size=16)


if __name__ == "__main__":
    pl.Trainer(max_epochs=1, callbacks=[GraphCallback()]).fit(Classifier())
