"""Tells when given functions start and end on one thread, without patching or hooking anything of torch.

torch's own hooks would change what it does: `torch.compile` traces them and guards on them, `torch.export` takes
another path if there is any, and a ScriptModule refuses them. Nor is there one for the start of a backward pass.
"""

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType

from .frames import stack_of
from .table import OnEnd, OnStart, Subscription, Table

if sys.version_info >= (3, 12):
    from .sys_monitoring import Source
else:
    from .sys_settrace import Source

__all__ = ["CallWatcher", "OnEnd", "OnStart", "calls_unwatched"]


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.table = Table()
        self.source = Source(self.table)


_thread = _ThisThread()


def _forget_in_child() -> None:
    """A forked DataLoader worker would otherwise be watched, and slowed, for all its life."""
    for subscription in _thread.table.subscriptions:
        _thread.table.remove(subscription)
    _thread.source.refresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


class CallWatcher:
    """From its making to `stop`, calls a handler with the frame of each call of a function, on this thread.

    A handler may return another, for when that call ends. If either fails, later calls count as missed, unless
    `may_raise` lets the error into the watched code.
    """

    def __init__(self, handlers: Mapping[CodeType, OnStart], *, may_raise: bool = False) -> None:
        self._table, self._source = _thread.table, _thread.source
        self._subscription = Subscription(dict(handlers), may_raise)
        self._table.add(self._subscription)
        self._source.refresh()

    def stop(self) -> None:
        self._table.remove(self._subscription)
        self._source.refresh()

    def missed_calls(self) -> bool:
        """Has a profiler or a debugger kept us from seeing some?"""
        self._source.refresh()
        return self._subscription.interrupted

    @property
    def error(self) -> BaseException | None:
        """For the handler of a call that has raised. Before Python 3.12 it can't be seen beside a debugger."""
        return self._table.error

    def learn_route(self, frame: FrameType) -> None:
        """Note the functions through which this frame was reached."""
        routes = self._subscription.routes
        known = len(routes)
        routes.update((id(caller.f_code), caller.f_code) for caller in stack_of(frame))
        if len(routes) > known:
            self._table.update()

    def keep_to_routes(self, only: bool) -> None:
        """Before Python 3.12 all watched code is slower. So a long watch passes over what is on no known route."""
        if only != self._subscription.routes_only:
            self._subscription.routes_only = only
            self._table.update()
        self._source.refresh()


@contextmanager
def calls_unwatched() -> Iterator[None]:
    """For our own work, which would be slower under watch."""
    source = _thread.source
    source.pause()
    try:
        yield
    finally:
        source.resume()
