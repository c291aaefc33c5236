"""The numbers and switches that a run was given, and the digests that stand for private texts among them."""

import re
from hashlib import blake2b
from typing import Any

from .base import Count, Value

Plain = bool | int | float | str | tuple[bool | int | float | str | None, ...] | None
Entries = tuple[tuple[str, Plain], ...]  # a nested value has a dotted name


class ModuleSettings(Value, frozen=True):
    """What several modules have alike, so that a deep model's record stays small."""

    modules: tuple[Count, ...]  # into Model.modules
    entries: Entries = ()
    training: bool = True


class Scheduler(Value, frozen=True):
    name: str
    entries: Entries = ()


class OptimizerSettings(Value, frozen=True):
    name: str  # as in Model.optimizers
    kind: str  # its class
    groups: tuple[Entries, ...] = ()
    schedulers: tuple[Scheduler, ...] | None = None  # None: unknown


class Settings(Value, frozen=True):
    modules: tuple[ModuleSettings, ...] = ()
    hyperparameters: Entries = ()  # each under its whole path, such as `hparams.lr` or `net.config.vocab_size`
    optimizers: tuple[OptimizerSettings, ...] | None = None  # None: unknown
    trainer: Entries = ()  # precision, accumulation and clipping, in the trainer's own words


_DIGEST = re.compile(r"\(text [0-9a-f]{4}\)")
_PLAIN_NAME = re.compile(r"(?:[\w-]+\.)*")


def text_digest(text: str) -> str:
    """Of 16 bits: a change shows, and countless texts share each."""
    return text if _DIGEST.fullmatch(text) else f"(text {blake2b(text.encode(), digest_size=2).hexdigest()})"


def with_digests(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(with_digests, value))
    return text_digest(value) if isinstance(value, str) else value


def has_digest(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(has_digest, value))
    return isinstance(value, str) and _DIGEST.fullmatch(value) is not None


def safe_name(name: str) -> str:
    """A dict's key may be a path or an address too. From the first part that is no word on, it is a digest."""
    match = _PLAIN_NAME.match(name + ".")
    words = match[0] if match else ""
    return name if len(words) > len(name) else words + text_digest(name[len(words) :])
