"""A few of torch's functions take another way beside any dispatch mode. This undoes what that would change."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from . import private
from .interruptions import optional

_aten = torch.ops.aten
# For each op: where its result has the values and the vectors, and the function for the values alone.
_SPECTRA: dict[int, tuple[int, int, Callable[..., Tensor]]] = {
    id(_aten._linalg_svd.default): (1, 0, lambda matrix, _args: torch.linalg.svdvals(matrix)),
    id(_aten._linalg_eigh.default): (0, 1, lambda matrix, args: torch.linalg.eigvalsh(matrix, *args[:1])),
    id(_aten.linalg_eig.default): (0, 1, lambda matrix, _args: torch.linalg.eigvals(matrix)),
}
_CTC = id(_aten._ctc_loss.Tensor)
AFFECTED = frozenset({*_SPECTRA, _CTC})  # by id, as an op's hash is slow


def undo_effect(frame: FrameType, function: Any, args: Any, result: Any) -> object:
    """For an op in `AFFECTED`. Keep what this gives until the op's caller has returned."""
    with optional("undoing the tape's effect on an op"):
        if id(function) == _CTC:
            private.wrap_recomputations(frame, _beside_a_mode)
        elif type(args[0]) is Tensor and not (args[0].requires_grad and torch.is_grad_enabled()):
            return _values_alone_if_unused(frame, function, args, result)
    return None


def _beside_a_mode(recompute: Callable[..., object], *args: object) -> object:
    """`ctc_loss` saves two tensors more beside a mode, and a checkpoint raises if its second run saves fewer."""
    with private.PassiveMode():  # type: ignore[no-untyped-call]
        return recompute(*args)


def _values_alone_if_unused(frame: FrameType, function: Any, args: Any, result: Any) -> object:
    """Beside a mode `svdvals` and its kin ask for the vectors too, which changes the values' last bits.

    They show themselves by dropping the vectors before the caller's instruction is over.
    """
    values_at, vectors_at, compute = _SPECTRA[id(function)]
    matrix, values = weakref.ref(args[0]), weakref.ref(result[values_at])
    instruction, options = (id(frame), frame.f_lasti), args[1:]

    @private.never_compiled
    def dropped(_reference: object) -> None:
        caller, source, target = sys._getframe(1), matrix(), values()
        if source is None or target is None or (id(caller), caller.f_lasti) != instruction:
            return
        if private.count_modes() == 1:  # beside a mode of the user's they would be asked for anyway
            modes = private.take_modes()
            try:
                target.copy_(compute(source, options))
            finally:
                private.push_modes(modes)

    return weakref.ref(result[vectors_at], dropped)
