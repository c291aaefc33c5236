"""What optimizers hold, and when one has stepped on this thread."""

import threading
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from .private import outside_compiler


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def optimizer_names(optimizers: Sequence[Optimizer]) -> tuple[str, ...]:
    names = [type(optimizer).__name__ for optimizer in optimizers]
    return tuple(names if len(names) == 1 else (f"{name} ({index})" for index, name in enumerate(names)))


def optimizers_by_tensor(optimizers: Sequence[Optimizer]) -> dict[int, tuple[int, ...]]:
    """For the id of each tensor that optimizers hold, which do."""
    holders: dict[int, tuple[int, ...]] = {}
    for index, optimizer in enumerate(optimizers):
        for parameter in parameters_of(optimizer):
            holders[id(parameter)] = (*holders.get(id(parameter), ()), index)
    return holders


# All share one hook: torch fails if its table of hooks changes while another thread goes through it.
_listeners: dict["OptimizerSteps", int] = {}  # with their threads
_hooks: list[RemovableHandle] = []
_lock = threading.RLock()


@outside_compiler
def _stepped(optimizer: Optimizer, *_arguments: object) -> None:
    for listener, thread in list(_listeners.items()):
        if thread == threading.get_ident():
            listener.on_step(optimizer)


class OptimizerSteps:
    """Calls back after each step, from its making to `stop`."""

    def __init__(self, on_step: Callable[[Optimizer], None]) -> None:
        self.on_step = on_step
        with _lock:
            _listeners[self] = threading.get_ident()
            if not _hooks:
                _hooks.append(register_optimizer_step_post_hook(_stepped))

    def stop(self) -> None:
        with _lock:
            _listeners.pop(self, None)
            if _hooks and not _listeners:
                _hooks.pop().remove()
