"""Keeps a run's history in bounded memory: past a number of spans, neighbours are merged in pairs."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from ..values import paths
from ..values.base import as_size
from ..values.history import History, Number, Series, SeriesKind, Span
from ..values.loss_names import names_by_reach
from ..values.near_loss import Signature
from ..values.nodes import Term

# Together they keep the file under 200 kB.
MOST_MODULES = 100  # in a larger model, modules are taken together at the depth that fits
MOST_SPANS = 200
_MOST_CELLS = 16_000  # where there are many rows, there are fewer spans
_FEWEST_SPANS = 8
_EXACT_SHARE = 4  # one span in so many is at the start, and is never merged
_MOST_LOSSES, _MOST_TERMS = 8, 16

NO_GRADIENT = -1.0
_DIGITS: dict[SeriesKind, int] = {"loss": 7, "rate": 6, "update": 3, "weight": 6, "share": 3}

_Row = tuple[SeriesKind, Hashable]


@dataclass(eq=False)
class FollowedLoss:
    """The backward passes that end in the same ops, and reach the same parts of the model."""

    reach: Set[str]
    first: int  # step
    last: int


@dataclass(eq=False)
class FollowedRate:
    name: str  # it changes as further optimizers or groups appear

    def __str__(self) -> str:
        return self.name


class _Cell(NamedTuple):
    peak: float  # the largest in size; infinite if one was not finite
    total: float
    passes: int = 1

    def __or__(self, other: "_Cell") -> "_Cell":
        return _Cell(max(self.peak, other.peak, key=abs), self.total + other.total, self.passes + other.passes)


@dataclass
class _Bucket:
    """A span that is still being filled."""

    first: int
    last: int
    squares: list[float] = field(default_factory=list)  # for each module, the largest squared norm of its gradient
    cells: dict[_Row, _Cell] = field(default_factory=dict)

    def take_squares(self, squares: list[float]) -> None:
        """Modules may have been added since."""
        shorter, longer = sorted((self.squares, squares), key=len)
        self.squares = [a if a > b else b for a, b in zip(shorter, longer)] + longer[len(shorter) :]

    def take_cell(self, row: _Row, cell: _Cell) -> None:
        self.cells[row] = self.cells[row] | cell if row in self.cells else cell


def _module_at(parameter: str, depth: int) -> str:
    return ".".join((paths.parent(parameter) or parameter).split(".")[:depth])


def _deepest_that_fits(parameters: list[str]) -> int:
    for depth in range(max((name.count(".") for name in parameters), default=1), 1, -1):
        if len({_module_at(name, depth) for name in parameters}) <= MOST_MODULES:
            return depth
    return 1


class HistoryKeeper:
    def __init__(self) -> None:
        self.modules: dict[str, int] = {}  # with their positions
        self._depth, self._root = 0, ""
        self._position_of: dict[str, int] = {}  # of each parameter's module
        self._last_names: Sequence[str] = ()  # of the last pass, with their positions
        self._last_positions: list[int] = []
        self._losses: dict[Hashable, FollowedLoss] = {}
        self._owners: dict[frozenset[str], frozenset[str]] = {}  # of the latest sets of parameters
        self._rows: dict[_Row, None] = {}
        self._buckets: list[_Bucket] = []
        self._width, self._exact = 1, 0  # the steps in a span, but for so many at the start

    @property
    def is_empty(self) -> bool:
        return not self._buckets

    def meet(self, parameters: Iterable[str]) -> None:
        """The model's, before the first row."""
        if not self._depth:
            names = list(parameters)
            self._depth, self._root = _deepest_that_fits(names), paths.common(map(paths.parent, names))
            self._positions(names)

    def _positions(self, names: Iterable[str]) -> list[int]:
        positions = []
        for name in names:
            if name not in self._position_of:
                self._position_of[name] = self.modules.setdefault(_module_at(name, self._depth), len(self.modules))
            positions.append(self._position_of[name])
        return positions

    def loss_for(self, step: int, ops: Signature, reach: frozenset[str]) -> FollowedLoss:
        if reach not in self._owners:
            owners = frozenset(paths.relative(name, self._root).partition(".")[0] for name in reach)
            self._owners = dict([*self._owners.items(), (reach, owners)][-_MOST_LOSSES:])
        key = ops, self._owners[reach]
        if key not in self._losses and len(self._losses) < _MOST_LOSSES:
            self._losses[key] = FollowedLoss(reach, step, step)
        loss = self._losses.get(key) or max(self._losses.values(), key=lambda one: (len(reach & one.reach), one.last))
        loss.last = max(loss.last, step)
        return loss

    def add_gradients(self, step: int, names: Sequence[str], norms: Sequence[float]) -> list[float]:
        """It gives the squared norm of each module."""
        if names != self._last_names:
            self._last_names, self._last_positions = names, self._positions(names)
        if math.isnan(sum(norms)):
            norms = [math.inf if math.isnan(norm) else norm for norm in norms]
        squares = [NO_GRADIENT] * len(self.modules)
        for at, norm in zip(self._last_positions, norms):
            squares[at] = norm * norm if squares[at] < 0 else norm * norm + squares[at]
        self._bucket_of(step).take_squares(squares)
        return squares

    def add_updates(self, step: int, updates: Mapping[str, tuple[float, float]], still: Set[str]) -> None:
        """A sample can't prove that nothing moved, so a zero counts only if the whole tensors are `still`."""
        by_module: dict[str, list[str]] = {}
        for name in updates:
            by_module.setdefault(_module_at(name, self._depth), []).append(name)
        for module, names in by_module.items():
            change, size = (math.hypot(*column) for column in zip(*(updates[name] for name in names)))
            if size and (change or still >= set(names)):
                self.add(step, "update", module, change / size)

    def add_terms(self, step: int, loss: FollowedLoss, terms: Sequence[Term]) -> None:
        for term in terms[:_MOST_TERMS]:
            if term.weight is not None:
                self.add(step, "weight", (loss, term.name), term.weight)
            if term.share is not None:
                self.add(step, "share", (loss, term.name), term.share)

    def add(self, step: int, kind: SeriesKind, key: Hashable, value: float) -> None:
        value = value if math.isfinite(value) else math.inf
        self._rows[kind, key] = None
        self._bucket_of(step).take_cell((kind, key), _Cell(value, value))

    def _bucket_of(self, step: int) -> _Bucket:
        """Spans begin at multiples of their width, so that those of two runs fit into each other."""
        buckets = self._buckets
        if buckets and step <= buckets[-1].last:
            return next((bucket for bucket in reversed(buckets) if bucket.first <= step), buckets[0])
        if len(buckets) > self._exact and step // self._width == buckets[-1].first // self._width:
            buckets[-1].last = step
            return buckets[-1]
        buckets.append(_Bucket(step, step))
        rows = len(self.modules) + max(len(self.modules), len(self._rows))  # each module has its updates too
        room = max(_FEWEST_SPANS, min(MOST_SPANS, _MOST_CELLS // max(rows, 1)))
        while len(self._buckets) > room:
            self._merge(room // _EXACT_SHARE)
        return self._buckets[-1]

    def _merge(self, exact: int) -> None:
        self._width, self._exact = 2 * self._width, exact
        merged = self._buckets[: exact + 1]
        for bucket in self._buckets[exact + 1 :]:
            if bucket.first // self._width != merged[-1].first // self._width:
                merged.append(bucket)
                continue
            merged[-1].last = bucket.last
            merged[-1].take_squares(bucket.squares)
            for row, cell in bucket.cells.items():
                merged[-1].take_cell(row, cell)
        self._buckets = merged

    def loss_names(self) -> dict[FollowedLoss, str]:
        """A loss that takes the place of another, as when a term starts late, goes on under its name."""
        chains: list[list[FollowedLoss]] = []
        for loss in self._losses.values():
            ended = (chain for chain in chains if chain[-1].last < loss.first)
            chain = next((chain for chain in ended if not loss.reach or loss.reach & chain[-1].reach), None)
            if chain:
                chain.append(loss)
            else:
                chains.append([loss])
        names = names_by_reach([chain[0].reach for chain in chains]) if chains else []
        return {loss: name for chain, name in zip(chains, names) for loss in chain}

    def snapshot(self) -> Callable[[], History]:
        """The history as it is now, for another thread to make."""
        losses, rows = self.loss_names(), dict[tuple[SeriesKind, str], list[_Row]]()
        has_several = len(set(losses.values())) > 1
        for kind, key in sorted(self._rows, key=lambda row: list(_DIGITS).index(row[0])):
            if isinstance(key, tuple):
                name = f"{key[1]} in {losses[key[0]]}" if has_several else key[1]
            else:
                name = losses[key] if isinstance(key, FollowedLoss) else str(key)
            rows.setdefault((kind, name), []).append((kind, key))
        buckets = [_Bucket(one.first, one.last, one.squares, dict(one.cells)) for one in self._buckets]
        return partial(_history_of, list(self.modules), rows, buckets)


def _rounded(number: float, digits: int) -> Number:
    return as_size(float(f"{number:.{digits}g}"))


def _history_of(modules: list[str], rows: dict[tuple[SeriesKind, str], list[_Row]], buckets: list[_Bucket]) -> History:
    table = [bucket.squares + [NO_GRADIENT] * (len(modules) - len(bucket.squares)) for bucket in buckets]
    trained = [at for at, squares in enumerate(zip(*table)) if max(squares) >= 0]
    spans = []
    for bucket, squares in zip(buckets, table):
        sizes = (_rounded(math.sqrt(squares[at]), 4) if squares[at] >= 0 else None for at in trained)
        spans.append(Span(bucket.first, bucket.last, tuple(sizes)))
    series = tuple(_series_of(kind, name, keys, buckets) for (kind, name), keys in rows.items())
    return History(tuple(modules[at] for at in trained), tuple(spans), series=series)


def _series_of(kind: SeriesKind, name: str, rows: list[_Row], buckets: list[_Bucket]) -> Series:
    cells: list[_Cell | None] = []
    for bucket in buckets:
        found = [bucket.cells[row] for row in rows if row in bucket.cells]
        cells.append(reduce(or_, found) if found else None)
    digits = _DIGITS[kind]
    values = tuple(_rounded(cell.peak, digits) if cell else None for cell in cells)
    if kind != "loss":
        return Series(kind, name, values)
    means = tuple(_rounded(cell.total / cell.passes, digits) if cell else None for cell in cells)
    return Series(kind, name, values, means, tuple(cell.passes if cell else 0 for cell in cells))
