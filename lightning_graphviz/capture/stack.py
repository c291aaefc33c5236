"""Reads from the stack where an op runs: in which module call, and at which place in the source.

Module hooks would tell the calls too, but they make `torch.compile` compile again and warn, and turn off fast paths.
No variable of the user's functions is read, and no frame is kept.
"""

from __future__ import annotations

import ast
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from types import CodeType, FrameType, MethodType

from torch import nn

from . import private
from .inventory import class_name
from .user_code import Owner, is_trainer, owner_of, source_text


class FrameRole(Enum):
    """What a function on the stack is to us."""

    OWN = auto()  # the user's code
    LIBRARY = auto()
    TORCH = auto()  # tells nothing
    FUNCTIONAL = auto()  # of torch.nn.functional, whose ops are one step to its caller
    SCALER = auto()
    OPTIMIZER = auto()
    FRAMEWORK = auto()  # such as a trainer's logging
    TRAINER = auto()  # its callers only started the training
    CALL = auto()
    INNER_CALL = auto()


@dataclass(eq=False, slots=True)
class Site:
    """An instruction of the user's code or a library's, with the sites that led to it."""

    code: CodeType
    instruction: int
    line: int
    caller: Site | None
    own: Site | None = None  # the innermost that is in the user's own code
    expression: ast.AST | None = None  # `expressions.py` looks it up when it is first wanted
    was_looked_up: bool = False
    _text: str = ""

    def __str__(self) -> str:
        shown = self.own or self
        shown._text = shown._text or source_text(shown.code.co_filename, shown.line)
        return shown._text


@dataclass(eq=False, slots=True)
class RunningCall:
    """One call of a module, or of a custom Function's `forward`."""

    module: Callable[[], nn.Module | None]  # a weak reference
    kind: str  # the module's class; empty for a Function
    parent: RunningCall | None
    site: Site | None
    number: int  # of the latest node as it began: for a Function, its own
    function: RunningCall | None = None  # the outermost Function that it is, or is in
    is_starved: bool = False  # in a reentrant checkpoint of which no input requires a gradient
    had_gradients: bool = False  # they were on for some op
    first: int = -1  # its ops on the tape
    last: int = -1

    def lineage(self) -> list[RunningCall]:
        """It, and the calls around it."""
        calls = [self]
        while parent := calls[-1].parent:
            calls.append(parent)
        return calls


# An enum's members are slow to look up, and these are wanted for each frame of each op.
_OWN, _LIBRARY, _TORCH, _SCALER, _OPTIMIZER = (
    FrameRole.OWN,
    FrameRole.LIBRARY,
    FrameRole.TORCH,
    FrameRole.SCALER,
    FrameRole.OPTIMIZER,
)
_TRAINER, _CALL, _INNER_CALL = FrameRole.TRAINER, FrameRole.CALL, FrameRole.INNER_CALL
_BY_MODULE = {
    "torch.nn.functional": FrameRole.FUNCTIONAL,
    "torch.amp.grad_scaler": FrameRole.SCALER,
    "torch.distributed.fsdp.sharded_grad_scaler": FrameRole.SCALER,
}
_OVERRIDES = ("__torch_function__", "__torch_dispatch__")


def _role_of(frame: FrameType) -> FrameRole:
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    if code is private.CALL_CODE:
        return FrameRole.CALL
    if code is private.INNER_CALL_CODE:
        return FrameRole.INNER_CALL
    if is_trainer(frame):
        return FrameRole.TRAINER
    if module in _BY_MODULE:
        return _BY_MODULE[module]
    if module.startswith("torch.optim."):
        return FrameRole.OPTIMIZER
    if module.partition(".")[0] in ("torch", "lightning_graphviz") or code.co_name in _OVERRIDES:
        return FrameRole.TORCH
    return {Owner.USER: FrameRole.OWN, Owner.LIBRARY: FrameRole.LIBRARY}.get(owner_of(frame), FrameRole.FRAMEWORK)


def _is_static_forward(code: CodeType) -> bool:
    return code.co_name == "forward" and code.co_varnames[:1] != ("self",)


def _no_module() -> None:
    return None


Location = tuple[RunningCall | None, Site | None, FrameRole]  # the last is what the site called to make the op
OnCall = Callable[[RunningCall, FrameType], None]


class StackReader:
    def __init__(self, on_call: OnCall) -> None:
        """`on_call` hears of each call as its first op runs."""
        self._on_call = on_call
        self._roles: dict[int, FrameRole] = {}  # by a code's id, as hashing code is slow
        self._codes: list[CodeType] = []  # so that their ids stay theirs
        self._sites: dict[tuple[int, int, Site | None], Site] = {}
        self._by_forward: dict[int, tuple[weakref.ref[MethodType], RunningCall]] = {}
        self._last_call: RunningCall | None = None

    def place(self, innermost: FrameType, number: int, in_function: bool) -> Location | None:
        """None for an op of one of torch's optimizers. `number` is that of the latest node."""
        frames: list[tuple[FrameType, FrameRole, object]] = []
        call, forward, roles = None, None, self._roles
        frame: FrameType | None = innermost
        while frame is not None:  # outwards, up to a call that is known
            role = roles.get(id(frame.f_code)) or self._learn_role(frame)
            if role is _INNER_CALL:
                forward = private.bound_forward(frame)
                known = self._by_forward.get(id(forward))
                if known and known[0]() is forward:
                    call = known[1]
                    break
            elif role is _TRAINER:
                break
            elif role is _OPTIMIZER and not frames:
                return None
            elif role is not _TORCH or in_function:
                frames.append((frame, role, forward))
                forward = None
            frame = frame.f_back

        site, through = call.site if call else None, _TORCH
        for frame, role, forward in reversed(frames):
            if role is _CALL:
                call = self._module_call(frame, forward, call, site, number)
                continue
            if in_function and _is_static_forward(frame.f_code):
                call = self._function_call(frame, call, site, number)
            if role is _OWN or role is _LIBRARY:
                key = id(frame.f_code), frame.f_lasti, site
                site, through = self._sites.get(key) or self._add_site(frame, role, site), _TORCH
            elif through is _TORCH or role is _SCALER:
                through = role
        self._last_call = call
        return call, site, through

    def _learn_role(self, frame: FrameType) -> FrameRole:
        self._codes.append(frame.f_code)
        role = self._roles[id(frame.f_code)] = _role_of(frame)
        return role

    def _add_site(self, frame: FrameType, role: FrameRole, caller: Site | None) -> Site:
        site = Site(frame.f_code, frame.f_lasti, frame.f_lineno or 0, caller)
        if role is FrameRole.LIBRARY and caller:
            site.own = caller.own or (caller if self._roles[id(caller.code)] is FrameRole.OWN else None)
        self._sites[id(frame.f_code), frame.f_lasti, caller] = site
        return site

    def _still_running(self, module: object, parent: RunningCall | None, site: Site | None) -> RunningCall | None:
        """The last op's call of this module from this place."""
        for call in self._last_call.lineage() if self._last_call else ():
            if call.parent is parent and call.site is site and call.module() is module:
                return call
        return None

    def _module_call(
        self, frame: FrameType, forward: object, parent: RunningCall | None, site: Site | None, number: int
    ) -> RunningCall:
        module, _, _ = private.called_module(frame)
        is_bound_anew = type(forward) is MethodType and "forward" not in vars(module)
        if not is_bound_anew and (running := self._still_running(module, parent, site)):
            return running
        call = RunningCall(weakref.ref(module), class_name(module), parent, site, number)
        if parent:
            call.function, call.is_starved = parent.function, parent.is_starved
        if is_bound_anew and isinstance(forward, MethodType):
            self._by_forward[id(forward)] = weakref.ref(forward), call
        self._on_call(call, frame)
        return call

    def _function_call(
        self, frame: FrameType, parent: RunningCall | None, site: Site | None, number: int
    ) -> RunningCall:
        running = self._still_running(None, parent, site)
        if running and running.number == number:
            return running
        call = RunningCall(_no_module, "", parent, site, number)
        call.function = (parent and parent.function) or call
        call.is_starved = bool(parent and parent.is_starved)
        self._on_call(call, frame)
        return call
