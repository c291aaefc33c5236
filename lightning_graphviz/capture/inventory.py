"""The modules and parameters that a model owns, under the names that its user gave them."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..values import paths
from ..values.base import Shape
from ..values.graph import Model, Parameter
from ..values.text import printable
from . import private
from .interruptions import let_through

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
# Dropouts share no public base class. These cover torch's, torchvision's, timm's and those of Transformers.
_DROPOUT_CLASSES = ("Dropout", "DropPath", "StochasticDepth")
_RATE_ATTRIBUTES = ("p", "drop_prob")


def plain_shape(sizes: Iterable[object]) -> Shape:
    return tuple([size if type(size) is int else None for size in sizes])


def shape_of(tensor: Tensor) -> Shape | None:
    try:
        return plain_shape(tensor.shape)
    except RuntimeError as error:  # lazy and not yet initialised, or nested
        let_through(error)
        return None


def class_name(module: nn.Module) -> str:
    kind = type(module)
    name = kind.__name__
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", name))
    if name.startswith("FSDP") and len(kind.__bases__) == 2:
        return kind.__bases__[1].__name__
    return name if name.isidentifier() else printable(name)


class OwnedModule(NamedTuple):
    path: str  # the first, if it has several
    module: nn.Module


class OwnedParameter(NamedTuple):
    names: list[str]  # several if it is tied
    tensor: Tensor


class Inventory:
    """A model's live objects at one moment. It holds them, so their ids stay theirs."""

    def __init__(self, model: nn.Module | None) -> None:
        self.modules: dict[int, OwnedModule] = {}
        self.parameters: dict[int, OwnedParameter] = {}
        self.kinds: dict[str, str] = {}
        self.parallel: list[nn.Module] = []  # the wrappers among its modules that train on several devices
        self._aliases: set[tuple[int, str]] = set()  # a parameter's id, with each name after its first
        self.stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by id: FSDP2's copy of a parameter, and the parameter
        self._flattened: set[int] = set()  # the ids of what FSDP1 keeps in a flat parameter
        self._tables: list[Iterable[object]] = []  # each module's children and parameters, as they are at any time
        if model is not None:
            self._add(model)
        self._members = list(chain.from_iterable(self._tables))

    def is_outdated(self) -> bool:
        """Has a module or a parameter been added, removed or replaced since? It is far quicker than a new one."""
        members = list(chain.from_iterable(self._tables))
        return len(members) != len(self._members) or not all(map(is_, members, self._members))

    def _add(self, model: nn.Module) -> None:
        stack: list[tuple[str, nn.Module, tuple[int, ...]]] = [("", model, ())]
        while stack:
            path, module, above = stack.pop()
            key, prefix = id(module), f"{path}." if path else ""
            if key not in self.modules:
                self.modules[key] = OwnedModule(path, module)
                self.kinds[path] = class_name(module)
                if isinstance(module, _PARALLEL):
                    self.parallel.append(module)
                if type(module).__name__.startswith(("FSDP", "FullySharded")):
                    self._meet_sharded(module, prefix)
            children, parameters = private.own_members(module)
            self._tables += children.values(), parameters.values()
            for name, tensor in parameters.items():
                if tensor is not None:
                    self._add_parameter(prefix + _clean(name), tensor)
            if children:
                above = (*above, key)  # a module may hold one of its ancestors
                for name, child in reversed(list(children.items())):
                    if child is not None and id(child) not in above:
                        wrapped = name in private.WRAPPER_NAMES or (name == "module" and isinstance(module, _PARALLEL))
                        stack.append((path if wrapped else prefix + _clean(name), child, above))

    def _meet_sharded(self, module: nn.Module, prefix: str) -> None:
        """So that the parameters are the same ones, whether or not the module is gathered just now."""
        if hasattr(type(module), "_get_fsdp_state"):
            self.stand_ins.update((id(pair[0]), pair) for pair in private.fsdp2_stand_ins(module))
        elif flat := private.fsdp1_flat_parameter(module):
            self._add_parameter(prefix + "_flat_param", flat[0])
            self._flattened |= flat[1]

    def _add_parameter(self, name: str, tensor: Tensor) -> None:
        if id(tensor) in self.stand_ins:
            tensor = self.stand_ins[id(tensor)][1]
        key = id(tensor)
        if key in self._flattened:
            return
        known = self.parameters.get(key)
        if known is None:
            self.parameters[key] = OwnedParameter([name], tensor)
        elif name != known.names[0] and (key, name) not in self._aliases:
            self._aliases.add((key, name))
            known.names.append(name)

    def with_stand_ins(self) -> dict[int, OwnedParameter]:
        """The parameters, also by the ids of the tensors that the graph has in their place."""
        owned = {
            key: OwnedParameter(self.parameters[id(parameter)].names, stand_in)
            for key, (stand_in, parameter) in self.stand_ins.items()
            if id(parameter) in self.parameters
        }
        return owned | self.parameters if owned else self.parameters

    def named(self) -> dict[str, Tensor]:
        return {names[0]: tensor for names, tensor in self.parameters.values()}

    def buffers(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for path, module in self.modules.values():
            found |= {paths.join(path, _clean(name)): one for name, one in module.named_buffers(recurse=False)}
        return found

    def dropout_rates(self) -> dict[str, float]:
        """By path. They are read from `vars`, as a property would run the user's code."""
        dropouts = {kind for kind in set(self.kinds.values()) if any(word in kind for word in _DROPOUT_CLASSES)}
        rates = {}
        for path, module in self.modules.values():
            if self.kinds[path] in dropouts:
                for rate in map(vars(module).get, _RATE_ATTRIBUTES):
                    if isinstance(rate, (int, float)) and 0 <= rate <= 1:
                        rates[path] = float(rate)
        return rates

    def describe(self) -> Model:
        with private.subclasses_off():
            parameters = [
                Parameter(names[0], shape_of(tensor), tensor.requires_grad, tuple(names[1:]))
                for names, tensor in self.parameters.values()
            ]
        return Model(tuple(self.kinds.items()), tuple(parameters))


def _clean(name: str) -> str:
    return name if name.isprintable() else printable(name)
