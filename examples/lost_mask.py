"""Two runs of one language model. In today's, a refactoring has lost the causal mask of one block."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_graphviz import GraphCallback, diff


class LanguageModel(pl.LightningModule):
    def __init__(self, unmasked=()):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(4))
        causal = nn.Transformer.generate_square_subsequent_mask(15)
        self.masks = [torch.zeros(15, 15) if index in unmasked else causal for index in range(4)]

    def training_step(self, tokens):
        hidden = self.embed(tokens[:, :-1])
        for block, mask in zip(self.blocks, self.masks):
            hidden = block(hidden, mask)
        return nn.functional.cross_entropy(self.head(hidden).mT, tokens[:, 1:])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def train(folder, unmasked=()):
    torch.manual_seed(0)
    loader = DataLoader(torch.randint(50, (160, 16)), batch_size=8, shuffle=True)
    pl.Trainer(max_epochs=1, default_root_dir=folder, callbacks=[GraphCallback()]).fit(LanguageModel(unmasked), loader)


if __name__ == "__main__":
    train("last_week")
    train("today", unmasked=[2])
    print(diff("last_week", "today"))
