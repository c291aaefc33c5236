"""What the user's functions called their small tensors, and what those held. It keeps no graph."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from numbers import Real
from types import CodeType, FrameType, SimpleNamespace
from typing import NamedTuple, cast

from torch import Tensor, nn

from . import private
from .edges import keep_freeing_flat, unwrap
from .inventory import Inventory
from .private import never_compiled, outside_compiler

_MOST_SCOPES = 256  # the latest: a loss is summed last, and by the outermost functions
_MOST_MEMBERS = 64  # of one container
_MOST_ELEMENTS = 2**16  # of a term that has one value for each sample

Scalar = Tensor | float  # without a graph


class Named(NamedTuple):
    name: str
    value: Tensor  # detached


class Kind(Enum):
    PLAIN = "a number, or a tensor that needs no gradient"
    GRAPH = "a tensor that has a graph, or a container with one"
    MODULE = "a torch module"
    OTHER = "anything else, a leaf that needs a gradient too"


class Local(NamedTuple):
    kind: Kind = Kind.OTHER
    scalar: Scalar | None = None  # if it is one number
    members: Mapping[str, "Local"] | None = None  # of a container, by key or position
    address: object = None  # of that number or a module, to know it again elsewhere


@dataclass
class Scope:
    """One call of a function."""

    code: CodeType
    lines_with_ops: Set[int]
    caller: int  # which call
    last_line: int
    locals: dict[str, Local] = field(default_factory=dict)
    named: dict[int, Named] = field(default_factory=dict)  # by the number of the op that made the value
    returned: Local = field(default_factory=Local)


@never_compiled
def _is_small(value: object) -> bool:
    """One number, or one for each sample."""
    if type(value) is not Tensor or value.is_nested:
        return False
    return value.ndim == 0 or (value.shape[1:].numel() == 1 and value.shape[0] <= _MOST_ELEMENTS)


@never_compiled
def members_of(value: object) -> Iterator[tuple[str, object]]:
    """Only of containers whose reading runs none of the user's code. A position is no name, and begins with `[`."""
    if isinstance(value, dict):
        items = islice(dict.items(value), _MOST_MEMBERS)
        return ((key if type(key) is str else f"[{position}]", member) for position, (key, member) in enumerate(items))
    if isinstance(value, tuple) and isinstance(fields := getattr(type(value), "_fields", None), tuple):
        return zip(fields, tuple.__iter__(value))
    if type(value) in (list, tuple):
        return ((f"[{position}]", member) for position, member in enumerate(islice(value, _MOST_MEMBERS)))  # type: ignore[call-overload]
    if type(value) is SimpleNamespace or hasattr(type(value), "__dataclass_fields__"):
        return islice(getattr(value, "__dict__", {}).items(), _MOST_MEMBERS)
    return iter(())


def name_value(name: str, value: object, named: dict[int, Named]) -> None:
    if not (isinstance(value, Tensor) and _is_small(value) and value.grad_fn is not None):
        return
    fn = unwrap((value.grad_fn, value.output_nr))[0]
    if fn is not None and not value.output_nr:
        keep_freeing_flat({fn: fn.next_functions}, safe_depth=0)  # we may see each link of a chain that is never walked
        for number in private.op_numbers([fn]).values():
            if number not in named or named[number].name.startswith("["):
                named[number] = Named(name, value.detach().clone())  # a caller may add to it in place


def name_attributes(inventory: Inventory) -> dict[int, Named]:
    """What modules keep of a step, such as `self.balance_loss`."""
    named: dict[int, Named] = {}
    for _, module in inventory.modules.values():
        for name, value in vars(module).items():
            if type(value) is Tensor:
                name_value(name, value, named)
    return named


def name_leaves(scopes: Iterable[Scope], leaves: Mapping[int, Tensor]) -> dict[int, Named]:
    """By node, those that are one number and were a variable."""
    names = {local.address: name for scope in scopes for name, local in scope.locals.items() if local.address}
    addresses = {node: private.storage_of(leaf) for node, leaf in leaves.items() if _is_small(leaf)}
    return {node: Named(names[at], leaves[node].detach()) for node, at in addresses.items() if at in names}


def _of_tensor(tensor: Tensor) -> Local:
    """The tensor itself is not kept: one without a graph may get one later."""
    kind = Kind.PLAIN if not tensor.requires_grad else Kind.OTHER if tensor.is_leaf else Kind.GRAPH
    if not (_is_small(tensor) and tensor.numel() == 1):
        return Local(kind)
    storage = private.storage_of(tensor)
    if storage is None or storage[1] > tensor.element_size():
        return Local(kind, tensor.detach().clone())  # or it would keep all of a larger tensor
    return Local(kind, tensor.detach(), address=storage)


def _local(name: str, value: object, named: dict[int, Named], *, nested: bool = False) -> Local:
    if isinstance(value, Tensor):
        name_value(name, value, named)
        return _of_tensor(value)
    if type(value) in (int, float, bool):
        return Local(Kind.PLAIN, cast(float, value), address=id(value))
    if isinstance(value, Real):  # such as NumPy's
        return Local(Kind.PLAIN, float(value))
    if isinstance(value, nn.Module):
        return Local(Kind.MODULE, address=id(value))
    members = {} if nested else {key: _local(key, member, named, nested=True) for key, member in members_of(value)}
    return Local(
        Kind.GRAPH if any(member.kind is Kind.GRAPH for member in members.values()) else Kind.OTHER, members=members
    )


class Scopes:
    def __init__(self) -> None:
        self.by_call: dict[int, Scope] = {}  # the oldest first

    @never_compiled
    def note_return(self, frame: FrameType, call: int, caller: int, lines_with_ops: Set[int], value: object) -> None:
        """Only a function that returns something small, or makes ops and returns nothing, may have summed a loss."""
        if (
            _is_small(value)
            or type(value) is float
            or (lines_with_ops and (value is None or any(_is_small(m) for _, m in members_of(value))))
        ):
            self.note(frame, call, caller, lines_with_ops, value)

    @outside_compiler
    def note(self, frame: FrameType, call: int, caller: int, lines_with_ops: Set[int], returned: object = None) -> None:
        scope = Scope(frame.f_code, lines_with_ops, caller, frame.f_lineno or 0)
        try:
            with private.subclasses_off():
                variables = list(frame.f_locals.items())
                # A key tells more than the variable that a loop over the keys leaves behind.
                variables.sort(key=lambda variable: not isinstance(variable[1], dict))
                _local("[]", returned if isinstance(returned, dict) else None, scope.named)
                scope.locals = {name: _local(name, value, scope.named) for name, value in variables}
                scope.returned = _local("[]", returned, scope.named)
        except Exception:  # it runs inside the user's step, and costs only some names
            return
        self.by_call.pop(call, None)
        self.by_call[call] = scope
        if len(self.by_call) > _MOST_SCOPES:
            del self.by_call[next(iter(self.by_call))]
