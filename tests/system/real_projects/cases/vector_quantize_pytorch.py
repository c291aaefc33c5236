"""Quantizers between a linear encoder and decoder."""

import torch
from torch import nn
from torch.nn import functional as F
from vector_quantize_pytorch import FSQ, LFQ, ResidualVQ, VectorQuantize

from ..case import Case
from ..training import in_lightning


def autoencoder_loss(net):
    x = torch.randn(4, 16, 6)
    quantized, _indices, *own_losses = net.quantizer(net.encoder(x))
    return F.mse_loss(net.decoder(quantized), x) + sum(loss.sum() for loss in own_losses)


def trained(kind, **options):
    def build():
        return nn.ModuleDict(
            {"encoder": nn.Linear(6, 8), "quantizer": kind(dim=8, **options), "decoder": nn.Linear(8, 6)}
        )

    return in_lightning(build, autoencoder_loss)


CASES = [
    Case("VectorQuantize", trained(VectorQuantize, codebook_size=16, kmeans_init=True, threshold_ema_dead_code=2)),
    Case(
        "VectorQuantize-cosine",
        trained(VectorQuantize, codebook_size=16, use_cosine_sim=True, codebook_diversity_loss_weight=0.1),
    ),
    Case("ResidualVQ", trained(ResidualVQ, codebook_size=16, num_quantizers=3)),
    Case("FSQ", trained(FSQ, levels=[5, 5, 3])),
    Case("LFQ", trained(LFQ, codebook_size=16)),
]
