"""The conditions under which we work in the middle of the user's training."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..values.gc_pause import collector_paused
from .interception import calls_unwatched
from .private import subclasses_off


@contextmanager
def own_work() -> Iterator[None]:
    """At full speed, and without running any code of the user's tensor subclasses."""
    with calls_unwatched(), subclasses_off(), collector_paused():
        yield
