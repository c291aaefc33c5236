"""The digest that stands for a private text in a record, and how it compares with a text that a record kept."""

import re
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from typing import Any

from msgspec.structs import replace

from .stored_settings import Entries, Settings

_DIGEST = re.compile(r"\(text [0-9a-f]{4}\)")
_PLAIN_NAME = re.compile(r"(?:[\w-]+\.)*")


def digest(text: str) -> str:
    """Of 16 bits: a change shows, and countless texts share each."""
    return text if _DIGEST.fullmatch(text) else f"(text {blake2b(text.encode(), digest_size=2).hexdigest()})"


def with_digests(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(with_digests, value))
    return digest(value) if isinstance(value, str) else value


def has_digest(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(has_digest, value))
    return isinstance(value, str) and _DIGEST.fullmatch(value) is not None


def safe_name(name: str) -> str:
    """A dict's key may be a path or an address too. From the first part that is no word on, it is a digest."""
    match = _PLAIN_NAME.match(name + ".")
    words = match[0] if match else ""
    return name if len(words) > len(name) else words + digest(name[len(words) :])


def _all_entries(settings: Settings) -> Iterator[Entries]:
    yield from (settings.hyperparameters, settings.trainer, *(module.entries for module in settings.modules))
    for optimizer in settings.optimizers or ():
        yield from (*optimizer.groups, *(scheduler.entries for scheduler in optimizer.schedulers or ()))


def _changed(settings: Settings, change: Callable[[Entries], Entries]) -> Settings:
    optimizers = []
    for optimizer in settings.optimizers or ():
        schedulers = optimizer.schedulers and tuple(replace(s, entries=change(s.entries)) for s in optimizer.schedulers)
        optimizers.append(replace(optimizer, groups=tuple(map(change, optimizer.groups)), schedulers=schedulers))
    modules = tuple(replace(module, entries=change(module.entries)) for module in settings.modules)
    stored = None if settings.optimizers is None else tuple(optimizers)
    return Settings(modules, change(settings.hyperparameters), stored, change(settings.trainer))


def comparable(sides: Iterable[Settings]) -> list[Settings]:
    """Where one side has a digest, all get one. So a text that was kept equals its digest, and is not shown."""
    sides = list(sides)
    stored = (entry for side in sides for entries in _all_entries(side) for entry in entries)
    private = {name for name, value in stored if has_digest(value)}

    def conceal(entries: Entries) -> Entries:
        named = ((safe_name(name), value) for name, value in entries)
        return tuple((name, with_digests(value) if name in private else value) for name, value in named)

    return [_changed(side, conceal) for side in sides]
