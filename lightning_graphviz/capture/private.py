"""Every private torch API that we use, each behind a function with a fallback (docs/support.md)."""

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

GradFn = Any  # torch has no usable type for a grad_fn node
Edge = tuple[GradFn, int]
Undo = Callable[[], object]

PACKED = object()  # a saved tensor that can't be seen without running the user's unpack hook
CUSTOM_SAVED = "_raw_saved_tensors"  # the field for a custom Function's `save_for_backward`


def op_counter() -> Callable[[], int] | None:
    """A function for the number that this thread's next op will get. Without it, modules are inferred."""
    return getattr(torch._C._autograd, "_get_sequence_nr", None)


def op_numbers(fns: Iterable[GradFn]) -> dict[GradFn, int]:
    """The number that each op got. Without them, ops come in depth-first order."""
    try:
        return {fn: fn._sequence_nr() for fn in fns}
    except AttributeError:
        return {}


def output_metadata(fn: GradFn) -> Any:
    """Has the `shape` and `dtype` of each forward output. Without it, ops have neither."""
    return getattr(fn, "_input_metadata", ())


def saved_fields(kind: type) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Name and attribute of the plain values, then of the tensors, that a kind of op saves.

    Reading a `_saved_` tensor reruns a checkpointed block, so tensors go by their `_raw_saved_` twin.
    """
    fields = dir(kind)
    tensors = [(field.removeprefix("_raw_saved_"), field) for field in fields if field.startswith("_raw_saved_")]
    plain = [
        (field.removeprefix("_saved_"), field)
        for field in fields
        if field.startswith("_saved_") and f"_raw{field}" not in fields
    ]
    return plain, tensors


def peek_saved(fn: GradFn, field: str) -> list[Any]:
    """What a `_raw_saved_` field holds: tensors, None, or whatever a hook packed."""
    try:
        raw = getattr(fn, field)
        return [saved.data for saved in raw] if type(raw) is tuple else [raw.data]
    except RuntimeError:  # freed by a backward pass
        return []
    except AttributeError:
        return [PACKED]


def unpack_saved(fn: GradFn, field: str) -> Any:
    """The saved tensor or tensors themselves where that runs no hook, or else what `peek_saved` sees."""
    try:
        raw = getattr(fn, field)
    except RuntimeError:
        return None
    several = type(raw) is tuple
    if all(getattr(saved, "unpack_hook", PACKED) is None for saved in (raw if several else [raw])):
        try:
            return fn.saved_tensors if is_custom(fn) else getattr(fn, field[4:])
        except RuntimeError:  # freed, or changed in place since
            pass
    seen = [value if value is None or isinstance(value, Tensor) else PACKED for value in peek_saved(fn, field)]
    return tuple(seen) if several else next(iter(seen), None)


def storage_of(tensor: Any) -> tuple[int, int] | None:
    """An identity for a tensor's storage, and its bytes; None if it has none, as sparse tensors do."""
    if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
        return None
    try:
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    except RuntimeError:
        return None


def view_base(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_base", None)


def is_custom(fn: GradFn) -> bool:
    return isinstance(fn, torch.autograd.function.BackwardCFunction)


def in_custom_forward() -> bool:
    """Is a custom Function's forward running? It turns forward-mode AD off, as `no_grad` does not."""
    enabled = getattr(torch._C, "_is_fwd_grad_enabled", None)
    return enabled is not None and not enabled() and not torch.is_inference_mode_enabled()


def own_members(module: nn.Module) -> tuple[Iterable[tuple[str, Any]], Iterable[tuple[str, Any]]]:
    """A module's own children and parameters, ties included. The public way is five times as slow."""
    try:
        return module._modules.items(), module._parameters.items()
    except AttributeError:
        return module.named_children(), module.named_parameters(recurse=False, remove_duplicate=False)


def around_compilation(before: Undo, after: Undo) -> Undo:
    """Call two functions around each compilation. Without this, hooks cost one extra compilation."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    if handler is None:
        return lambda: None
    start, end = (lambda *_: before()), (lambda *_: after())
    handler.register_start_callback(start)
    handler.register_end_callback(end)

    def undo() -> None:
        for callbacks, ours in ((handler.start_callbacks, start), (handler.end_callbacks, end)):
            if ours in callbacks:  # `torch.compiler.reset` clears them
                callbacks.remove(ours)

    return undo


def after_this_backward(callback: Undo) -> bool:
    """From inside a backward pass, call a function at its end. Without this, a raw one is not captured."""
    queue = getattr(getattr(torch.autograd.Variable, "_execution_engine", None), "queue_callback", None)
    if queue is not None:
        queue(callback)
    return queue is not None


def running_backward(thread: int) -> tuple[Any, bool]:
    """The tensors of the outermost `backward` that a thread is in, and whether another is nested in it.

    Without them, a raw `loss.backward()` is not captured.
    """
    frame: FrameType | None = sys._current_frames().get(thread)
    tensors = []
    while frame is not None:
        if frame.f_code is torch.autograd.backward.__code__:
            tensors.append(frame.f_locals.get("tensors"))
        frame = frame.f_back
    return tensors[-1] if tensors else None, len(tensors) > 1
