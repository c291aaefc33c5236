"""Small things to do with Python's frames. None keeps a frame, as that would keep its tensors."""

from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..private import never_compiled


def stack_of(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


Tracer = Callable[[FrameType, str, Any], object]


class Both:
    """Two tracers in one frame's `f_trace`, or one before whatever was there."""

    @never_compiled
    def __init__(self, first: Tracer, second: Any) -> None:
        self.first, self.second = first, second

    @never_compiled
    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        self.first(frame, event, argument)
        if self.second is not None:
            self.second(frame, event, argument)


class _FrameFinalizer:
    """Frames take no weak references. This is put in a frame's `f_trace`, and so is freed with it."""

    __slots__ = ("_earlier", "_on_freed")

    @never_compiled
    def __init__(self, on_freed: Callable[[], None], earlier: object) -> None:
        self._on_freed, self._earlier = on_freed, earlier

    @never_compiled
    def __call__(self, *_event: object) -> None:
        """A debugger that starts later calls it."""

    @never_compiled
    def __del__(self) -> None:
        self._on_freed()


@never_compiled
def when_freed(frame: FrameType, callback: Callable[[], None]) -> bool:
    """Call back once a frame is gone: as it ends, or later if a traceback holds it. False if a debugger has it."""
    earlier = frame.f_trace
    if isinstance(earlier, Both):  # its lines are being followed
        earlier.second = _FrameFinalizer(callback, earlier.second)
        return True
    if earlier is not None and not isinstance(earlier, _FrameFinalizer):
        return False
    frame.f_trace = _FrameFinalizer(callback, earlier)
    return True
