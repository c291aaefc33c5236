"""A GPU's graph without a GPU: on the meta device, torch's CUDA and cuDNN ops make their real autograd nodes.

Which op is called, and how, is written here after torch's own dispatch. test_gpu.py checks that on a real device.
"""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from torch.nn import functional as F

aten = torch.ops.aten
RELU, TANH, LSTM, GRU = range(4)


def cudnn_rnn(mode, x, *arguments):
    if isinstance(arguments[2], bool):
        state, weights, bias, layers, dropout, train, bidirectional, batch_first = arguments
        batch_sizes = []
    else:
        sizes, state, weights, bias, layers, dropout, train, bidirectional = arguments
        batch_sizes, batch_first = sizes.tolist(), False
    hidden, cell = state if mode == LSTM else (state, None)
    width = (hidden if cell is None else cell).shape[-1]
    projection = 0 if hidden.shape[-1] == width else hidden.shape[-1]
    settings = mode, width, projection, layers, batch_first, dropout, train, bidirectional, batch_sizes
    return torch._cudnn_rnn(x, weights, 4 if bias else 2, None, hidden, cell, *settings, None)[: 2 + (mode == LSTM)]


def lstm_cell(x, state, input_weight, hidden_weight, *biases):
    return aten._thnn_fused_lstm_cell(x @ input_weight.t(), state[0] @ hidden_weight.t(), state[1], *biases)[:2]


def efficient_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    if attn_mask is not None:
        attn_mask = F.pad(attn_mask, (0, 3))[..., :-3].expand(*query.shape[:3], -1)
    kernel = aten._scaled_dot_product_efficient_attention
    return kernel(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def flash_attention(query, key, value, _mask=None, dropout_p=0.0, is_causal=False, scale=None):
    width = query.shape[-1]
    padded = [F.pad(tensor, (0, -width % 8)) if width % 8 else tensor for tensor in (query, key, value)]
    result = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale or width**-0.5)[0]
    return result[..., :width] if width % 8 else result


def dropout(x, rate, train):
    return torch.native_dropout(x, rate, train)[0] if rate and train else x


def with_gpu_ops(case, attention=efficient_attention):
    stand_ins = [
        (torch._VF, "rnn_relu", partial(cudnn_rnn, RELU)),
        (torch._VF, "rnn_tanh", partial(cudnn_rnn, TANH)),
        (torch._VF, "lstm", partial(cudnn_rnn, LSTM)),
        (torch._VF, "gru", partial(cudnn_rnn, GRU)),
        (torch._VF, "lstm_cell", lstm_cell),
        (torch._VF, "dropout", dropout),
        (torch, "batch_norm", lambda *arguments: torch.cudnn_batch_norm(*arguments[:-1])[0]),
        (F, "scaled_dot_product_attention", attention),
    ]
    with ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(mock.patch.object(*stand_in, create=True))
        return case.graph("meta")
