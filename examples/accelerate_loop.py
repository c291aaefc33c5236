"""An Accelerate loop with accumulation, inside `watch`. It needs `pip install accelerate`."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import watch

model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))
loader = DataLoader(TensorDataset(torch.randn(256, 8), torch.randint(3, (256,))), batch_size=16)
accelerator = Accelerator(gradient_accumulation_steps=2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

with watch(model, optimizer, logdir="runs/accelerate"):
    for x, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(x), labels))
            optimizer.step()
            optimizer.zero_grad()

print("Open loss.svg in the folder named above, or run: tensorboard --logdir runs")
