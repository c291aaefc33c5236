"""The settings that a diff tells of."""

import torch

from lightning_graphviz import diff, record


def traced(net, loss=lambda y: y.sum(), shape=(8, 4)):
    with record(net) as recording:
        return recording.trace(loss(net(torch.randn(shape))))


def told(a, b):
    return [setting.message for setting in diff(a, b).settings]
