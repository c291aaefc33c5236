"""Models that a GPU may run with other kernels than a CPU.

`python tests/support/devices.py FOLDER` saves their records.
"""

import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from helpers import Net
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn

from lightning_graphviz import record

SEQUENCES, IMAGES, VOLUMES, ROWS = (3, 5, 16), (2, 16, 6, 6), (2, 16, 4, 4, 4), (3, 16)


@dataclass
class Case:
    """`call(part, h)` lies between a learned input and the loss."""

    part: object = nn.Identity
    shape: tuple = SEQUENCES
    call: object = lambda part, h: part(h)
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    learned_input: bool = True

    def graph(self, device):
        torch.manual_seed(0)
        model = Net(self.loss, part=self.part())
        model.gain = nn.Parameter(torch.ones(self.shape[-1]), self.learned_input)
        model.to(device, self.dtype)
        x = torch.randn(self.shape).to(device, self.dtype)
        with record(model) as recording, torch.autocast(device, self.autocast) if self.autocast else nullcontext():
            loss = model(x)
        return recording.trace(loss)

    def loss(self, model, x):
        return self.call(model.part, x * model.gain).tanh().mean()


def module(kind, *arguments, shape=SEQUENCES, **options):
    return Case(partial(kind, *arguments, **options), shape)


def function(call, shape=SEQUENCES, **case):
    return Case(shape=shape, call=lambda _, h: call(h), **case)


def output(part, h):
    return part(h)[0]


def last_state(part, h):
    state = part(h)[1]
    return (state[0] if isinstance(state, tuple) else state)[-1]


def everything(part, h):
    out, (hidden, cell) = part(h)
    return out.sum() + hidden.exp().sum() * cell.sin().sum()


def carried(part, h):
    return part(h, part(h)[1])[0]


def pack(h):
    return rnn.pack_padded_sequence(h, [2, 3, 1, 3, 2], enforce_sorted=False)


def packed(part, h):
    return rnn.pad_packed_sequence(part(pack(h))[0])[0]


def packed_state(part, h):
    return last_state(part, pack(h))


def recurrent(kind, call=output, shape=SEQUENCES, **options):
    return Case(partial(kind, 16, 16, **options), shape, call)


def unrolled(cell, h):
    state = None
    for step in h:
        state = cell(step, state)
    return state[0] if isinstance(state, tuple) else state


def attention(mask=None, width=16, **options):
    def call(h):
        masks = {None: None, "bool": h[0, 0, :, :5] > -9, "float": h[0, 0, :, :5].detach(), "learned": h[0, 0, :, :5]}
        return F.scaled_dot_product_attention(h.sin(), h.cos(), h.exp(), masks[mask], **options)

    return function(call, (2, 2, 5, width))


def grouped_attention(h):
    return F.scaled_dot_product_attention(h, h[:, :2].cos(), h[:, 2:].exp(), enable_gqa=True)


def ctc(h, on_host=False):
    targets = torch.tensor([1, 2, 3, 1, 2], dtype=torch.int32 if on_host else torch.long)
    return F.ctc_loss(h.log_softmax(2), targets if on_host else targets.to(h.device), [3] * 5, [1] * 5)


def warped(h, **options):
    grid = F.affine_grid(h[:, 0, :2, :3], list(h.shape), **options)
    return F.grid_sample(h, grid, **options)


def indices(h):
    return (h[..., 0] > 0).long()


def pretrained(name, config, inputs, **options):
    def part():
        import transformers

        return getattr(transformers, name)(getattr(transformers, config)(**options)).train()

    return Case(part, (2, 3, 32, 32), lambda part, h: part(**inputs(h)).last_hidden_state, learned_input=False)


def tokens(h):
    return {"input_ids": indices(h)[:, 0]}


def padded_tokens(h):
    return tokens(h) | {"attention_mask": (torch.arange(32, device=h.device) < 30).expand(2, 32)}


def pixels(h):
    return {"pixel_values": h}


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
TEXT = SMALL | {"vocab_size": 8}
CASES = {
    "dropout": module(nn.Dropout, 0.2),
    "dropout-functional": function(partial(F.dropout, p=0.2)),
    "dropout-in-place": module(nn.Dropout, 0.2, inplace=True),
    "dropout-2d": module(nn.Dropout2d, 0.2, shape=IMAGES),
    "dropout-alpha": module(nn.AlphaDropout, 0.2),
    "batch-norm-1d": module(nn.BatchNorm1d, 16, shape=ROWS),
    "batch-norm": module(nn.BatchNorm2d, 16, shape=IMAGES),
    "batch-norm-3d": module(nn.BatchNorm3d, 16, shape=VOLUMES),
    "batch-norm-eval": Case(lambda: nn.BatchNorm2d(16).eval(), IMAGES),
    "batch-norm-plain": module(nn.BatchNorm2d, 16, affine=False, shape=IMAGES),
    "instance-norm": module(nn.InstanceNorm2d, 16, affine=True, shape=IMAGES),
    "instance-norm-plain": module(nn.InstanceNorm2d, 16, shape=IMAGES),
    "group-norm": module(nn.GroupNorm, 4, 16, shape=IMAGES),
    "layer-norm": module(nn.LayerNorm, 16),
    "rms-norm": module(nn.RMSNorm, 16),
    "rms-norm-eps": module(nn.RMSNorm, (5, 16), 1e-3),
    "rms-norm-plain": module(nn.RMSNorm, 16, elementwise_affine=False),
    "rms-norm-frozen": Case(lambda: nn.RMSNorm(16).requires_grad_(False)),
    "rms-norm-first": replace(module(nn.RMSNorm, 16), learned_input=False),
    "conv-1d": module(nn.Conv1d, 5, 4, 3),
    "conv": module(nn.Conv2d, 16, 4, 3, shape=IMAGES),
    "conv-3d": module(nn.Conv3d, 16, 4, 3, shape=VOLUMES),
    "conv-depthwise": module(nn.Conv2d, 16, 16, 3, groups=16, shape=IMAGES),
    "conv-transposed": module(nn.ConvTranspose2d, 16, 4, 3, 2, shape=IMAGES),
    "linear": module(nn.Linear, 16, 4),
    "weight-norm": Case(lambda: parametrizations.weight_norm(nn.Linear(16, 4))),
    "spectral-norm": Case(lambda: parametrizations.spectral_norm(nn.Linear(16, 4))),
    "embedding": Case(partial(nn.Embedding, 4, 4), call=lambda part, h: part(indices(h))),
    "embedding-bag": Case(partial(nn.EmbeddingBag, 4, 4), call=lambda part, h: part(indices(h))),
    "max-pool-1d": module(nn.MaxPool1d, 2),
    "max-pool": module(nn.MaxPool2d, 2, shape=IMAGES),
    "average-pool": module(nn.AvgPool2d, 2, shape=IMAGES),
    "adaptive-pool": module(nn.AdaptiveAvgPool2d, 2, shape=IMAGES),
    "global-pool": module(nn.AdaptiveAvgPool2d, 1, shape=IMAGES),
    "nearest": module(nn.Upsample, scale_factor=2, shape=IMAGES),
    "bilinear": module(nn.Upsample, scale_factor=2, mode="bilinear", shape=IMAGES),
    "activations": function(lambda h: F.logsigmoid(F.gelu(F.silu(F.glu(h)))).softmax(1).relu()),
    "cross-entropy": function(lambda h: F.cross_entropy(h, indices(h)), ROWS),
    "distances": function(lambda h: torch.cdist(h, h.sin()) + F.cosine_similarity(h, h.sin()).sum()),
    "ctc": function(ctc),
    "ctc-cudnn": function(partial(ctc, on_host=True)),
    "warp": function(partial(warped, align_corners=False), IMAGES),
    "warp-cudnn": function(partial(warped, align_corners=True), IMAGES),
    "lstm-all": recurrent(nn.LSTM, everything, num_layers=2),
    "lstm-projected": recurrent(nn.LSTM, proj_size=4),
    "rnn-relu": recurrent(nn.RNN, nonlinearity="relu"),
    "attention": attention(),
    "attention-causal": attention(is_causal=True),
    "attention-scaled": attention(scale=0.5),
    "attention-dropout": attention(dropout_p=0.1),
    "attention-causal-dropout": attention(is_causal=True, dropout_p=0.1),
    "attention-mask": attention("bool"),
    "attention-mask-dropout": attention("float", dropout_p=0.1),
    "attention-learned-mask": attention("learned"),
    "attention-narrow": attention(width=6),
    "attention-grouped": function(grouped_attention, (2, 4, 5, 16)),
    "attention-3d": function(lambda h: F.scaled_dot_product_attention(h, h.sin(), h.cos(), dropout_p=0.1)),
    "attention-queries": function(
        lambda h: F.scaled_dot_product_attention(h, h.detach(), h.sin(), dropout_p=0.1), (2, 2, 5, 16)
    ),
    "multihead": Case(partial(nn.MultiheadAttention, 16, 2, 0.1), call=lambda part, h: part(h, h, h)[0]),
    "encoder": module(nn.TransformerEncoderLayer, 16, 2, 16),
    "encoder-no-dropout": module(nn.TransformerEncoderLayer, 16, 2, 16, 0.0, batch_first=True),
    "decoder": Case(partial(nn.TransformerDecoderLayer, 16, 2, 16), call=lambda part, h: part(h, h.sin())),
    "gpt2": pretrained("GPT2Model", "GPT2Config", tokens, **TEXT),
    "llama": pretrained("LlamaModel", "LlamaConfig", tokens, num_key_value_heads=2, **TEXT),
    "bert": pretrained("BertModel", "BertConfig", padded_tokens, **TEXT),
    "resnet": pretrained("ResNetModel", "ResNetConfig", pixels, embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
    "vit": pretrained("ViTModel", "ViTConfig", pixels, image_size=32, **SMALL),
}
for kind, cell in ((nn.LSTM, nn.LSTMCell), (nn.GRU, nn.GRUCell), (nn.RNN, nn.RNNCell)):
    name = kind.__name__.lower()
    CASES |= {
        name: recurrent(kind),
        f"{name}-first": replace(recurrent(kind), learned_input=False),
        f"{name}-deep": recurrent(kind, num_layers=2, dropout=0.2, batch_first=True),
        f"{name}-bidirectional": recurrent(kind, num_layers=2, bidirectional=True),
        f"{name}-state": recurrent(kind, last_state, num_layers=2),
        f"{name}-carried": recurrent(kind, carried),
        f"{name}-packed": recurrent(kind, packed),
        f"{name}-packed-data": recurrent(kind, lambda part, h: part(pack(h))[0].data),
        f"{name}-no-bias": recurrent(kind, bias=False),
        f"{name}-unbatched": recurrent(kind, shape=ROWS),
        f"{name}-one-step": recurrent(kind, carried, (1, 5, 16)),
        f"{name}-frozen": Case(lambda kind=kind: kind(16, 16, 2).requires_grad_(False), call=output),
        f"{name}-packed-state": recurrent(kind, packed_state, num_layers=2, bidirectional=True, dropout=0.2),
        f"{name}-cell": recurrent(cell, unrolled),
        f"{name}-cell-no-bias": recurrent(cell, unrolled, bias=False),
    }
for name in [name for name in CASES if name.startswith(("attention", "rms"))] + [
    *("dropout", "batch-norm", "layer-norm", "lstm", "gru", "lstm-cell", "encoder", "gpt2", "llama", "bert", "resnet")
]:
    CASES[f"{name}-bf16"] = replace(CASES[name], dtype=torch.bfloat16)
for name in ("attention", "attention-dropout", "encoder"):
    CASES[f"{name}-fp16"] = replace(CASES[name], dtype=torch.float16)
    CASES[f"{name}-fp64"] = replace(CASES[name], dtype=torch.float64)
for name in ("linear", "layer-norm", "cross-entropy", "encoder", "gpt2", "llama", "bert", "resnet", "vit"):
    CASES[f"{name}-autocast"] = replace(CASES[name], autocast=torch.bfloat16)

if __name__ == "__main__":
    for name, case in CASES.items():
        for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
            try:
                case.graph(device).save(Path(sys.argv[1], f"{name}.{device}.json"))
            except Exception as error:
                print(name, device, repr(error)[:200])
