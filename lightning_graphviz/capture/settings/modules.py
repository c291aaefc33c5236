"""Each module's own settings and mode, and the hyperparameters and configs that modules hold.

Settings are told from state by a class's code: what a method assigns after the object is built is state.
"""

import dis
import math
import re
from collections.abc import Iterator, Mapping, Set
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import jit, nn

from ...values import paths
from ...values.settings import Entries, ModuleSettings, Plain, Settings
from ..inventory import Inventory
from .plain import entries, is_config, is_model_config, may_keep, members_of

MOST_OF_A_MODULE = 48
MOST_HYPERPARAMETERS = 500

# Lightning's `save_hyperparameters` fills the first.
_CONFIG_NAMES = ("_hparams", "config", "cfg", "args", "hparams", "opt", "opts", "conf")
# Torch's, Lightning's and Transformers' own bookkeeping, and a layer's number, which follows from its place.
_NO_SETTINGS = frozenset(
    {"training", "prepare_data_per_node", "allow_zero_length_dataloader_with_multiple_devices"}
    | {"name_or_path", "warnings_issued", "generation_config", "layer_idx", "layer_id", "layer_index"}
)
# Names of what a loop or a callback keeps on a module. The module's own code would not show that they move.
_PROGRESS = re.compile(
    r"^(last|prev|previous|best|running|current|cur)_|^(n_|num_|total_)?(steps?|iters?|epochs?|calls|updates|batches)$"
    r"|(^|_)(step|iter|iteration|epoch|count|counter|seen|done|batch_idx|time|cached)$"
)


class _Layout(NamedTuple):
    """Which of a module's attributes may be settings."""

    names: tuple[str, ...]
    arguments: frozenset[str]  # of its `__init__`
    configs: tuple[str, ...]
    public: frozenset[str]  # the arguments of torch's own classes


class _Config(NamedTuple):
    path: str
    value: object
    is_public: bool


_layouts: WeakKeyDictionary[type, dict[tuple[str, ...], _Layout]] = WeakKeyDictionary()


def read_model(inventory: Inventory) -> Settings:
    """Modules of one class whose attributes are the same are read once, as a deep model has many."""
    layouts: dict[tuple[type, tuple[str, ...]], _Layout] = {}
    read: dict[tuple[object, ...], list[int]] = {}
    alike: dict[str, tuple[Entries, bool, list[int]]] = {}  # by their text, as 1 and True would be one key
    configs: dict[int, _Config] = {}
    for index, (path, module) in enumerate(dict(inventory.modules.values()).items()):
        own = vars(module)
        shape = type(module), tuple(own)
        layout = layouts.get(shape) or layouts.setdefault(shape, _layout_of(*shape))
        training = own.get("training") is True or _is_training_script(module)
        key = (id(layout), training, *map(_identity, map(own.get, layout.names)))
        if key not in read:
            found = entries(_own_values(own, layout), MOST_OF_A_MODULE, layout.public)
            read[key] = alike.setdefault(repr((found, training)), (found, training, []))[2]
        read[key].append(index)
        for name in layout.configs:
            is_logged = name == "_hparams" and own.get("_log_hyperparams") is True and _may_have_logger(own)
            config = _Config(paths.join(path, name.lstrip("_")), own[name], is_logged or is_model_config(own[name]))
            configs.setdefault(id(own[name]), config)
    modules = tuple(ModuleSettings(tuple(indices), found, training) for found, training, indices in alike.values())
    return Settings(modules, _hyperparameters(configs))


def _identity(value: object) -> object:
    """Each layer has its own object for a scale or a kernel's size."""
    is_plain = type(value) is float or (type(value) is tuple and all(type(item) is int for item in value))
    return (value,) if is_plain else id(value)


def _is_training_script(module: nn.Module) -> bool:
    """TorchScript keeps the mode outside `vars`."""
    return isinstance(module, jit.ScriptModule) and module.training


def _layout_of(kind: type[nn.Module], attributes: tuple[str, ...]) -> _Layout:
    known = _layouts.setdefault(kind, {})
    if attributes not in known:
        arguments = frozenset(init_arguments(kind))
        names = [name for name in attributes if _may_be_setting(name, arguments)]
        state = _state_among(set(names), kind) if names else set()
        configs = tuple(name for name in _CONFIG_NAMES if name in attributes)
        settings = tuple(name for name in names if name not in state)
        known[attributes] = _Layout(settings, arguments, configs, frozenset(torchs_arguments(kind)))
    return known[attributes]


def _may_be_setting(name: object, arguments: frozenset[str]) -> bool:
    if type(name) is not str or not may_keep(name) or name in _NO_SETTINGS or name in _CONFIG_NAMES:
        return False
    return name in arguments or not _PROGRESS.search(name)


def _own_values(own: dict[str, Any], layout: _Layout) -> Iterator[tuple[str, object]]:
    return ((name, own[name]) for name in layout.names if name in layout.arguments or _looks_written(own[name]))


def _looks_written(value: object) -> bool:
    """Unlike a list of past losses, a statistic of the data or a random draw. An argument need not."""
    if type(value) is float:
        return not math.isfinite(value) or _is_round(value) or _is_square_root(value)
    return not (issubclass(type(value), (list, dict)) or is_config(type(value)))


def _is_round(number: float) -> bool:
    """It has at most four digits. It may have been a float32."""
    return abs(float(f"{number:.4g}") - number) <= 1e-7 * abs(number)


def _is_square_root(number: float) -> bool:
    """Of a small whole number or its inverse, as attention's scale is."""
    square = number * number
    whole = max(square, 1 / square) if square else math.inf
    return whole <= 1024 and math.isclose(whole, round(whole), rel_tol=1e-9)


def _may_have_logger(own: Mapping[str, object]) -> bool:
    """Not if it is being trained without one."""
    return bool(getattr(own.get("_trainer"), "loggers", True))


def _hyperparameters(configs: dict[int, _Config]) -> Entries:
    """`configs` are by id. One that is part of another, as a text model's is of a CLIP's, is read there."""
    found: list[tuple[str, Plain]] = []
    parts: set[int] = set()
    for key, config in configs.items():
        if key not in parts and len(found) < MOST_HYPERPARAMETERS:
            members = members_of(config.value) or []
            parts.update(id(member) for _, member in members if is_config(type(member)))
            found += entries(members, MOST_HYPERPARAMETERS - len(found), config.is_public, f"{config.path}.")
    return tuple(found)


_STORE = dis.opmap["STORE_ATTR"]
_BUILDS = re.compile(r"__(init|post_init|setstate)__|_?(setup|build|init|configure)(_.*)?")


def init_arguments(kind: type) -> list[str]:
    """Those of the class and of its bases."""
    codes = (code for base in kind.__mro__ for code in _codes_of(vars(base).get("__init__")))
    return [name for code in codes for name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]]


def torchs_arguments(kind: type) -> set[str]:
    """Those of its bases that are torch's own."""
    return {name for base in kind.__mro__ if base.__module__.startswith("torch.") for name in init_arguments(base)}


def _state_among(names: Set[str], kind: type) -> set[str]:
    """Torch's own layers keep their state in buffers."""
    bases = (base for base in kind.__mro__ if not base.__module__.startswith(("torch.nn.", "builtins")))
    methods = (method for base in bases for name, method in vars(base).items() if not _BUILDS.fullmatch(name))
    codes = (code for method in methods for code in _codes_of(method))
    return {name for code in codes if _may_assign(code, names) for name in _assigned_by(code) & names}


def _may_assign(code: CodeType, names: Set[str]) -> bool:
    """A search of the bytes spares nearly every method its disassembly, which is slow."""
    if names.isdisjoint(code.co_names):
        return False
    return any(bytes([_STORE, at % 256]) in code.co_code for at, name in enumerate(code.co_names) if name in names)


def _codes_of(method: object) -> Iterator[CodeType]:
    """A function's code, with that of the functions that it wraps or defines."""
    codes, seen = [], set()
    while type(method) is FunctionType and method not in seen:
        seen.add(method)
        codes.append(method.__code__)
        method = vars(method).get("__wrapped__")
    for code in codes:
        codes += [inner for inner in code.co_consts if type(inner) is CodeType]
        yield code


@lru_cache(maxsize=1024)
def _assigned_by(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opcode == _STORE)
