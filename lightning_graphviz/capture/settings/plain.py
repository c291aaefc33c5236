"""Makes entries of the values that are plain data, of bounded size, and not a run's own.

A record gets shared. So a text is kept only where the caller says that it is public anyway; any other leaves a digest.
"""

import math
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from hashlib import blake2b
from itertools import islice
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import distributed

from ...values.nodes import Scalar
from ...values.settings import Entries, Plain, safe_name, text_digest
from ...values.text import clip, printable
from .secrets import is_location, is_secret_text, names_a_secret, names_secret_text, snake_case

MOST_CHARACTERS = 120  # of a text or a name
MOST_ITEMS = 16  # of a list; a longer one is told by its start and a digest
MOST_MEMBERS = 200  # of a nested mapping; a larger one is data, such as a vocabulary
_MOST_READ = 2_000  # characters or items; what is longer is left out unread
_MOST_DEPTH = 5

_SCALARS = (bool, int, float, str, type(None))
_SET_BY_SAVING = ("architectures", "dtype", "torch_dtype")  # Transformers writes them into a config at each checkpoint

# These differ between equal runs, or count a run's progress.
_OF_ONE_RUN = re.compile(
    r"""
    (^|_)(dir|dirpath|directory|folder|logdir|outdir|workdir|savedir|timestamp|hostname|pid|uuid|port|device)$
    | (^|_)(out|output|log|logs|logging|save|ckpt|checkpoint|results?|cache|tmp|run|exp)_(path|file|root)$
    | (^|_)(run|exp|experiment|job|trial|wandb)_(name|id)$
    | (^|_)(local|global|node|process)_(rank|index)$ | ^world_size$ | ^resume
    | ^(global|current|cur|last)_(step|epoch|iter|iteration)$ | ^(start|end)_time$ | ^transformers_version$
    """,
    re.VERBOSE,
)


class _LeftOutError(Exception):
    """The value is not plain, too large or a secret."""


def entries(
    members: Iterable[tuple[object, object]], most: int, public_keys: Set[str] | bool, prefix: str = ""
) -> Entries:
    """At most `most`, the shallow ones first. The texts under `public_keys` are kept; True stands for all keys."""
    found: list[tuple[str, Plain]] = []
    pending = [
        (name, value, 0, public_keys if isinstance(public_keys, bool) else name in public_keys)
        for name, value in _named(members, "")
    ]
    for name, value, depth, public in islice(pending, 10 * most):  # the list grows meanwhile
        if (inner := members_of(value)) is None:
            try:
                found.append((safe_name(prefix + name), _plain(name, value, public)))
            except _LeftOutError:
                continue
        elif depth < _MOST_DEPTH and len(inner) <= MOST_MEMBERS:
            public = public or is_model_config(value)
            pending += [(path, member, depth + 1, public) for path, member in _named(inner, f"{name}.")]
    return tuple(found[:most])


def _named(members: Iterable[tuple[object, object]], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in members:
        if type(key) in (str, int) and may_keep(name := str(key)) and not (name == "rank" and _is_own_rank(value)):
            yield clip(prefix + printable(name), MOST_CHARACTERS), value


def _is_own_rank(value: object) -> bool:
    """Else it is the rank of a matrix."""
    is_distributed = distributed.is_available() and distributed.is_initialized()
    return is_distributed and type(value) is int and value == distributed.get_rank()


def may_keep(name: str) -> bool:
    return 0 < len(name) <= MOST_CHARACTERS and _is_harmless(name)


@lru_cache(maxsize=4096)
def _is_harmless(name: str) -> bool:
    return not (name.startswith("_") or names_a_secret(name) or _OF_ONE_RUN.search(snake_case(name)))


def is_config(kind: type) -> bool:
    """Is it a class whose objects only hold named values?"""
    if kind in _SCALARS:
        return False
    is_dataclass = any("__dataclass_fields__" in vars(base) for base in kind.__mro__)
    return is_dataclass or issubclass(kind, (Namespace, SimpleNamespace)) or _is_of_transformers(kind)


def _is_of_transformers(kind: type) -> bool:
    return any(base.__name__.lower() == "pretrainedconfig" for base in kind.__mro__)


def is_model_config(config: object) -> bool:
    """Of Transformers or Diffusers, which save it with the model."""
    return _is_of_transformers(type(config)) or type(config).__module__ == "diffusers.configuration_utils"


def members_of(value: Any) -> list[tuple[object, object]] | None:
    """Those of a dict, a config or a list that holds more than numbers and texts. None for anything else."""
    kind = type(value)
    if kind in _SCALARS or issubclass(kind, torch.nn.Module):
        return None
    if kind.__module__.startswith("omegaconf.") and kind.__name__ == "DictConfig":
        value = _unresolved(value)
    if issubclass(type(value), dict):
        return list(islice(dict.items(value), _MOST_READ))
    if is_config(kind):
        left_out = _SET_BY_SAVING if _is_of_transformers(kind) else ()
        return [member for member in stored_fields(value) if member[0] not in left_out]
    if kind in (list, tuple) and len(value) <= MOST_ITEMS and any(type(item) in (dict, list, tuple) for item in value):
        return list(enumerate(value))
    return None


def stored_fields(config: object) -> list[tuple[object, object]]:
    """Those in its dict and in its slots. Reading a slot runs none of the user's code."""
    fields: list[tuple[object, object]] = list(getattr(config, "__dict__", {}).items())
    for base in type(config).__mro__:
        for name, slot in vars(base).items():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # it was never set
                    fields.append((name, slot.__get__(config)))
    return fields


def _unresolved(config: object) -> object:
    """An interpolation could run a resolver, or read a secret from the environment."""
    return sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)


def _plain(name: str, value: Any, is_public: bool) -> Plain:
    is_list = type(value) in (list, tuple, torch.Size)
    if is_list and (len(value) > _MOST_READ or _is_secret_pair(value)):
        raise _LeftOutError
    originals = value if is_list else [value]
    items = [_scalar(name, item) for item in originals]
    kept = [
        text_digest(item) if type(item) is str and _is_private(original, is_public) else item
        for original, item in zip(originals, items)
    ]
    if not is_list:
        return kept[0]
    if len(items) <= MOST_ITEMS and len(repr(tuple(items))) <= 4 * MOST_CHARACTERS:
        return tuple(kept)
    summary = _shortened(f"{len(items):,} items: {', '.join(map(str, items))}")
    return summary if kept == items else text_digest(summary)


def _is_private(original: object, is_public: bool) -> bool:
    """The name of an enum's member or of a dtype is none of the user's text."""
    return type(original) is str and (not is_public or is_location(original))


def _is_secret_pair(items: Sequence[object]) -> bool:
    """As `("Authorization", "…")`, but not the names of two projections, `("key", "value")`."""
    if len(items) != 2 or type(name := items[0]) is not str:
        return False
    return names_a_secret(name) or (names_secret_text(name) and items[1] not in ("query", "value"))


def _scalar(name: str, value: Any) -> Scalar:
    kind = type(value)
    if value is None or kind is bool or (kind is int and abs(value) < 2**63):
        return value  # type: ignore[no-any-return]
    if kind is float:
        return float(value) if math.isfinite(value) else str(value)  # JSON has no NaN
    if kind is str:
        return _text(name, value)
    if kind is torch.dtype:
        return str(value).removeprefix("torch.")
    if issubclass(kind, Enum):
        return _scalar(name, vars(value).get("_name_"))
    if _is_wrapped_number(value):
        return _scalar(name, value.item())
    raise _LeftOutError


def _is_wrapped_number(value: Any) -> bool:
    """One of NumPy's. A tensor is state more often than a setting."""
    return type(value).__module__ == "numpy" and type(value).__name__.startswith(("float", "int", "uint", "bool"))


def _text(name: str, text: str) -> str:
    if len(text) > _MOST_READ or names_secret_text(name) or is_secret_text(text):
        raise _LeftOutError
    return _shortened(printable(text))


def _shortened(text: str) -> str:
    """With a digest, so that a change in the part that is cut still shows."""
    if len(text) <= MOST_CHARACTERS:
        return text
    return f"{text[: MOST_CHARACTERS // 2]}… #{blake2b(text.encode(), digest_size=4).hexdigest()}"
