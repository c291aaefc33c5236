"""Each thread's tables, and the sources that feed them."""

import os
import sys
import threading

from . import sys_settrace
from .table import Table

if sys.version_info >= (3, 12):
    from .sys_monitoring import Source
else:
    from .sys_settrace import Source


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.table = Table()
        self.source = Source(self.table)
        # Lines always come from the trace function. A thread has only one, so calls that come from it share it.
        self.line_table: Table
        self.line_source: sys_settrace.Source
        if sys.version_info >= (3, 12):
            self.line_table = Table()
            self.line_source = sys_settrace.Source(self.line_table)
        else:
            self.line_table, self.line_source = self.table, self.source


this_thread = _ThisThread()


def _forget_in_child() -> None:
    """A forked DataLoader worker would otherwise be watched, and slowed, for all its life."""
    for table in (this_thread.table, this_thread.line_table):
        for subscription in table.subscriptions:
            table.remove(subscription)
    this_thread.source.refresh()
    this_thread.line_source.refresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
