"""Ways to put things into groups."""

from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


def grouped(items: Iterable[tuple[Key, Item]]) -> dict[Key, list[Item]]:
    """The items of each key, in their order."""
    groups: dict[Key, list[Item]] = {}
    for key, item in items:
        groups.setdefault(key, []).append(item)
    return groups


def connected(members: Iterable[Key], links: Iterable[tuple[Key, Key]]) -> Iterator[list[Key]]:
    """The members that links tie together, in their order."""
    position = {member: at for at, member in enumerate(members)}
    neighbours: dict[Key, list[Key]] = {member: [] for member in position}
    for one, other in links:
        neighbours[one].append(other)
        neighbours[other].append(one)
    for first in position:
        found, stack = [], [first]
        while stack:
            if (key := stack.pop()) in neighbours:
                stack += neighbours.pop(key)
                found.append(key)
        if found:
            yield sorted(found, key=position.__getitem__)


def sharing(members: Iterable[Key], traits: Iterable[tuple[Key, Hashable]]) -> Iterator[list[Key]]:
    """The members that a common trait ties together, in their order."""
    first_with: dict[Hashable, Key] = {}
    return connected(members, [(member, first_with.setdefault(trait, member)) for member, trait in traits])
