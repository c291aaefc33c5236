"""Torch's own database of ops gives the same values, gradients and fingerprints under the tape as without it."""

import os
import warnings
from contextlib import nullcontext
from itertools import islice

import torch
from helpers import in_child
from torch import nn
from torch.utils._pytree import tree_leaves

from lightning_graphviz import record, trace

SAMPLES = None if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 2  # of each op


def outcome(op, sample, context):
    """The results, their graph's fingerprint, and the gradients."""
    leaves = [one for one in tree_leaves([sample.input, sample.args, sample.kwargs]) if needs_gradient(one)]
    torch.manual_seed(0)
    with context as recording:
        results = [one for one in tree_leaves(op(sample.input, *sample.args, **sample.kwargs)) if needs_gradient(one)]
        if not results:
            return [], "", []
        fingerprint = (recording.trace if recording else trace)(results).fingerprint
        gradients = torch.autograd.grad(results, leaves, [torch.ones_like(one) for one in results], allow_unused=True)
    return results, fingerprint, gradients


def needs_gradient(value):
    return isinstance(value, torch.Tensor) and value.requires_grad


def compare_all():
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    compared, differing = set(), set()
    for op in op_db:
        if not op.supports_autograd or not op.supports_dtype(torch.float32, "cpu"):
            continue
        for sample in islice(op.sample_inputs("cpu", torch.float32, requires_grad=True), SAMPLES):
            try:
                results, fingerprint, gradients = outcome(op, sample, nullcontext())
            except (RuntimeError, NotImplementedError):  # torch can't differentiate this sample
                continue
            taped = outcome(op, sample, record(nn.Module()))
            compared.add(name := f"{op.name} {op.variant_test_name}")
            try:
                torch.testing.assert_close((taped[0], taped[2]), (results, gradients), rtol=0, atol=0, equal_nan=True)
                assert taped[1] == fingerprint
            except AssertionError as error:
                differing.add(f"{name}: {str(error)[:80] or 'fingerprint'}")
    return len(compared), sorted(differing)


def test_every_op_is_the_same_under_the_tape():
    compared, differing = in_child(compare_all)  # importing the database changes settings of torch
    assert differing == []
    assert compared > 450
