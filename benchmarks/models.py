"""The models that the benchmark and the gallery use: real architectures, made narrow."""

from functools import partial

import pytorch_lightning as pl
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader


class Workload(pl.LightningModule):
    """A model with one fixed batch. A subclass gives the picture its title."""

    def __init__(self, net, **batch):
        super().__init__()
        self.net, self.batch = net.train(), batch

    def training_step(self, _batch=None):
        output = self.net(**self.batch)
        return output if isinstance(output, torch.Tensor) else output.loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)

    def train_dataloader(self):
        return DataLoader(range(10_000))


class ResNet50(Workload):
    pass


class GPT2(Workload):
    pass


class Llama(Workload):
    pass


class LSTM(Workload):
    pass


class MixtureOfExperts(Workload):
    pass


def resnet50():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64, 128, 256, 512], num_labels=10)
    net = transformers.ResNetForImageClassification(config)
    return ResNet50(net, pixel_values=torch.randn(4, 3, 64, 64), labels=torch.randint(10, (4,)))


def language_model(kind, net):
    tokens = torch.randint(256, (2, 32))
    return kind(net, input_ids=tokens, labels=tokens)


def gpt2(layers):
    sizes = {"n_embd": 64, "n_head": 4, "vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_layer=layers, use_cache=False, **sizes)
    return language_model(GPT2, transformers.GPT2LMHeadModel(config))


def llama(layers):
    sizes = {"hidden_size": 64, "intermediate_size": 172, "num_attention_heads": 4, "vocab_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes)
    return language_model(Llama, transformers.LlamaForCausalLM(config))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(8, 32), nn.Linear(32, 1)

    def forward(self, sequence, target):
        state = None
        for step in sequence:
            state = self.cell(step, state)
        return nn.functional.mse_loss(self.head(state[0]), target)


def lstm(steps):
    return LSTM(Recurrent(), sequence=torch.randn(steps, 4, 8), target=torch.randn(4, 1))


class Routed(nn.Module):
    """Each token goes to its best expert, so most experts get none."""

    def __init__(self, experts):
        super().__init__()
        self.router = nn.Linear(32, experts)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(experts))

    def forward(self, x):
        weights, choices = self.router(x).softmax(-1).max(-1)
        for choice in choices.unique().tolist():
            (rows,) = torch.where(choices == choice)
            x = x.index_add(0, rows, weights[rows, None] * self.experts[choice](x[rows]))
        return x


class Mixture(nn.Module):
    def __init__(self, layers, experts):
        super().__init__()
        self.layers = nn.Sequential(*(Routed(experts) for _ in range(layers)))

    def forward(self, tokens):
        return self.layers(tokens).pow(2).mean()


def mixture(layers, experts):
    return MixtureOfExperts(Mixture(layers, experts), tokens=torch.randn(experts // 16, 32))


MODELS = {
    "resnet-50": resnet50,
    "gpt2-12": partial(gpt2, 12),
    "gpt2-48": partial(gpt2, 48),
    "llama-32": partial(llama, 32),
    "llama-80": partial(llama, 80),
    "lstm-1000": partial(lstm, 1_000),
    "lstm-10000": partial(lstm, 10_000),
}


def wide_gpt2():
    """Two layers of GPT-2's real width, on 1,024 tokens."""
    config = transformers.GPT2Config(n_layer=2, vocab_size=256, bos_token_id=0, eos_token_id=0, use_cache=False)
    tokens = torch.randint(256, (4, 256))
    return GPT2(transformers.GPT2LMHeadModel(config), input_ids=tokens, labels=tokens)
