"""A loop of your own, inside `watch`."""

import torch
from torch import nn

from lightning_graphviz import watch

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters())

with watch(model, optimizer, logdir="runs/plain"):
    for _ in range(20):
        x = torch.randn(16, 8)
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

print("Open loss.svg in the folder named above, or run: tensorboard --logdir runs")
