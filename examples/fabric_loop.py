"""A Fabric loop that trains an autoencoder."""

import torch
from lightning_fabric import Fabric
from lightning_fabric.loggers import TensorBoardLogger
from torch import nn

from lightning_graphviz import GraphCallback


def train():
    fabric = Fabric(devices=1, callbacks=[GraphCallback()], loggers=TensorBoardLogger("runs", name="fabric"))
    model = nn.Sequential(nn.Linear(8, 2), nn.Tanh(), nn.Linear(2, 8))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    for _ in range(20):
        x = torch.randn(16, 8, device=fabric.device)
        optimizer.zero_grad()
        fabric.backward(nn.functional.mse_loss(model(x), x))
        optimizer.step()


if __name__ == "__main__":
    train()
    print("Open loss.svg in the folder named above, or run: tensorboard --logdir runs")
