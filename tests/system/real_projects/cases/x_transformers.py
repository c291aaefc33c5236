"""Transformers in the package's own wrappers, which compute the loss."""

import torch
from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper, XTransformer

from ..case import Case
from ..training import in_lightning


def tokens():
    return torch.randint(1, 50, (4, 8))


def decoder():
    layers = Decoder(dim=16, depth=2, heads=2, rotary_pos_emb=True, ff_glu=True, attn_pre_talking_heads=True)
    return AutoregressiveWrapper(TransformerWrapper(num_tokens=50, max_seq_len=8, attn_layers=layers))


def encoder_decoder():
    sizes = {"num_tokens": 50, "depth": 2, "heads": 2, "max_seq_len": 8}
    return XTransformer(dim=16, **{f"{half}_{name}": size for half in ("enc", "dec") for name, size in sizes.items()})


CASES = [
    Case("AutoregressiveWrapper", in_lightning(decoder, lambda model: model(tokens()))),
    Case("XTransformer", in_lightning(encoder_decoder, lambda model: model(tokens(), tokens()))),
]
