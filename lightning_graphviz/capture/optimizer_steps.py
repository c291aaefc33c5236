"""Tells when an optimizer has stepped on this thread."""

import threading
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from .private import outside_compiler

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
