"""Makes entries of the values that are plain data, of bounded size, and not a run's own.

A record gets shared. Numbers, flags and enums are kept. A text is kept only where the caller says that it is public
anyway; any other leaves a digest. A credential leaves none, as that would confirm a guess at a weak password.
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
from typing import Any, NamedTuple

import torch
from torch import distributed

from ...values.flat_settings import snake_case, sounds_secret, with_private_keys
from ...values.nodes import Scalar
from ...values.settings import Entries, Plain, safe_name, text_digest
from ...values.text import clip, printable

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


# Of one key, in snake case. `sort_key` and `secret_mode` only sound like one.
_CREDENTIAL = re.compile(
    r"passw|passphrase|credential|authoriz|webhook|cookie|bearer|connection_?str|secrets?$|^token$"
    r"|(api|access|private|license|auth|secret|hf)_?(key|token)(?!s?_?(dim|size|len))"
    r"|(^|_)(pwd|pw|creds?|dsn|jwt|pin_?code|otp)(_|$)|(^|_)(o?auth|pass)$"
)
_PIN = re.compile(r"(password|passwd|pwd|secret|api_?key|pin_?code|otp)$")
_LEAST_PIN = 1_000
_CREDENTIAL_TEXT = re.compile(
    r"""
    ://[^/\s]*@ | \w:[^\s:@/]+@\w | ://\S*:\S*@               # a URL with credentials
    | ://\S*[?#]\S*= | ://hooks\. | /webhooks?/               # a signed URL, or a webhook
    | (?i:(passw(or)?d|pwd|secret|token|key|credentials?)["']?\s*[=:]\s*\S)
    | (?i:--[\w-]*(passw(or)?d|secret|token|key)\b)           # on a command line
    | (?i:\b(bearer|basic)\s+[\w.~+/=-]{12}) | -----BEGIN
    | \b(hf_|sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|ASIA|AIza|eyJ)[\w-]{8}
    """,
    re.VERBOSE,
)
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{24,}|[A-Za-z0-9+/]{40,}")
_LOCATION = re.compile(
    r"""
    :// | \bwww\.
    | (?<![\w.</)\]-])/\S | (?<![\w-])-\w+/                   # a path from the root, also after an option such as -I
    | ~[\w.-]*[/\\] | [A-Za-z]:[/\\] | \\\\                   # from a home folder, a drive or a server
    | \b[A-Za-z][\w.-]*:\d{2,5}\b | \b\d+\.\d+\.\d+\.\d+\b | \w@[\w-]+\.[A-Za-z]
    | \w\.[A-Za-z]{2,}/ | \w\.(com|org|edu|gov|io|internal|local|lan|corp)(?![\w.])
    """,
    re.VERBOSE,
)


class _LeftOutError(Exception):
    """The value is not plain, too large or a credential."""


class _Field(NamedTuple):
    name: str  # dotted
    value: object
    is_public: bool
    depth: int = 0
    private_from: int | None = None  # where the keys in its name begin to be private


def entries(
    members: Iterable[tuple[object, object]], most: int, public_keys: Set[str] | bool, prefix: str = ""
) -> Entries:
    """At most `most`, the shallow ones first. The texts under `public_keys` are kept; True stands for all keys."""
    pending = []
    for key, value in _named(members):
        is_public = public_keys if isinstance(public_keys, bool) else key in public_keys
        pending.append(_Field(key, value, is_public, private_from=0 if _is_address(key, is_public) else None))
    found: list[tuple[str, Plain]] = []
    for field in islice(pending, 10 * most):  # the list grows meanwhile
        inner = members_of(field.value)
        if inner is None:
            name = safe_name(prefix + field.name)
            if field.private_from is not None:
                name = safe_name(with_private_keys(prefix + field.name, len(prefix) + field.private_from))
            with suppress(_LeftOutError):
                found.append((name, _plain(field)))
        elif field.depth < _MOST_DEPTH and len(inner) <= MOST_MEMBERS:
            pending += _fields_in(field, inner)
    return tuple(found[:most])


def _fields_in(outer: _Field, members: list[tuple[object, object]]) -> Iterator[_Field]:
    """A key that is a plain word names a setting. Any other is a text, and may be a person or a host."""
    is_public = outer.is_public or is_model_config(outer.value)
    for key, value in _named(members):
        private_from = outer.private_from
        if private_from is None and _is_address(key, is_public):
            private_from = len(outer.name) + 1
        yield _Field(clip(f"{outer.name}.{key}", MOST_CHARACTERS), value, is_public, outer.depth + 1, private_from)


def _is_address(key: str, is_public: bool) -> bool:
    return bool(_LOCATION.search(key)) or not (is_public or re.fullmatch(r"[\w-]+", key))


def _named(members: Iterable[tuple[object, object]]) -> Iterator[tuple[str, object]]:
    for key, value in members:
        if type(key) in (str, int) and may_keep(str(key)) and not (key == "rank" and _is_own_rank(value)):
            yield clip(printable(str(key)), MOST_CHARACTERS), value


def _is_own_rank(value: object) -> bool:
    """Else it is the rank of a matrix."""
    is_distributed = distributed.is_available() and distributed.is_initialized()
    return is_distributed and type(value) is int and value == distributed.get_rank()


def may_keep(name: str) -> bool:
    return 0 < len(name) <= MOST_CHARACTERS and _is_harmless(name)


@lru_cache(maxsize=4096)
def _is_harmless(name: str) -> bool:
    return not (name.startswith("_") or _is_credential_text(name) or _OF_ONE_RUN.search(snake_case(name)))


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


def _plain(field: _Field) -> Plain:
    value: Any = field.value
    is_list = type(value) in (list, tuple, torch.Size)
    if is_list and (len(value) > _MOST_READ or _is_credential_pair(value)):
        raise _LeftOutError
    items, kept = [], []
    for original in value if is_list else [value]:
        if _is_credential(field.name, original):
            raise _LeftOutError
        item = _scalar(original)
        items.append(item)
        # The name of an enum's member or of a dtype is none of the user's text.
        is_private = type(original) is str and not _may_show(field, original)
        kept.append(text_digest(str(item)) if is_private else item)
    if not is_list:
        return kept[0]
    if len(items) <= MOST_ITEMS and len(repr(tuple(items))) <= 4 * MOST_CHARACTERS:
        return tuple(kept)
    summary = _shortened(f"{len(items):,} items: {', '.join(map(str, items))}")
    return summary if kept == items else text_digest(summary)


def _may_show(field: _Field, text: str) -> bool:
    return field.is_public and not _LOCATION.search(text) and not sounds_secret(field.name, is_text=True)


def _is_credential(name: str, value: object) -> bool:
    if type(value) is int:  # a password of digits, which YAML reads as a number
        return value >= _LEAST_PIN and bool(_PIN.search(snake_case(name)))
    if type(value) is not str:
        return False
    return any(_CREDENTIAL.search(snake_case(key)) for key in name.split(".")) or _is_credential_text(value)


def _is_credential_pair(items: Sequence[object]) -> bool:
    """As `("Authorization", "…")`, but not the names of two projections, `("key", "value")`."""
    if len(items) != 2 or type(name := items[0]) is not str:
        return False
    return sounds_secret(name[:_MOST_READ], is_text=items[1] not in ("query", "value"))


def _is_credential_text(text: str) -> bool:
    text = text[:_MOST_READ]
    return bool(_CREDENTIAL_TEXT.search(text)) or any(map(_looks_random, _LONG_WORD.findall(text)))


def _looks_random(word: str) -> bool:
    """`Wav2Vec2ForSequenceClassification` has digits too, but few."""
    return sum(map(str.isdigit, word)) >= 4 or sum(map(str.isupper, word)) > len(word) / 3


def _scalar(value: Any) -> Scalar:
    kind = type(value)
    if value is None or kind is bool or (kind is int and abs(value) < 2**63):
        return value  # type: ignore[no-any-return]
    if kind is float:
        return float(value) if math.isfinite(value) else str(value)  # JSON has no NaN
    if kind is str and len(value) <= _MOST_READ:
        return _shortened(printable(value))
    if kind is torch.dtype:
        return str(value).removeprefix("torch.")
    if issubclass(kind, Enum):
        return _scalar(vars(value).get("_name_"))
    if _is_wrapped_number(value):
        return _scalar(value.item())
    raise _LeftOutError


def _is_wrapped_number(value: Any) -> bool:
    """One of NumPy's. A tensor is state more often than a setting."""
    return type(value).__module__ == "numpy" and type(value).__name__.startswith(("float", "int", "uint", "bool"))


def _shortened(text: str) -> str:
    """With a digest, so that a change in the part that is cut still shows."""
    if len(text) <= MOST_CHARACTERS:
        return text
    return f"{text[: MOST_CHARACTERS // 2]}… #{blake2b(text.encode(), digest_size=4).hexdigest()}"
