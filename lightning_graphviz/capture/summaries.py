"""Sums up a tensor in a few figures, which are the same whatever its dtype, its device and its layout in memory."""

import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..values.numbers import UNIT, Labels, Summary
from . import private
from .interruptions import forgive
from .norms import can_read, is_recording_cuda_graph, joined, plain_values, sum_of_bits
from .updates import sample_of

# A flat tensor is seen as rows. Each projection gives a value the sign of its row times that of its column.
_COLUMNS, _ROWS = 1021, 1031  # primes, so that no dimension of a tensor falls into step with them
_PROJECTIONS = 8  # they estimate a difference within a factor of about two
_VALUES_PER_PROJECTION = 8  # so that the values can't be solved for
_SMALLEST_PIECE, _MOST_PIECES = 2**16, 32  # a tensor is copied to float32 piece by piece
_SMALL = 5 * _COLUMNS
_MOST_LABELS = 2**14  # that are looked at
_MOST_BITS = 24
_BITS_BEYOND_GUESSING = 256


class _Signs(NamedTuple):
    """A line for the sum and one for each projection."""

    columns: Tensor
    rows: Tensor  # twice over, so that a piece may begin at any
    first_values: Tensor  # the two multiplied out, which makes a small tensor one product


def _random_signs(count: int) -> Tensor:
    """From no generator of the user's."""
    noise = hashlib.shake_128(str(count).encode()).digest(count * _PROJECTIONS)
    signs = (torch.frombuffer(bytearray(noise), dtype=torch.uint8) % 2).view(-1, count).float() * 2 - 1
    return torch.cat([signs.new_ones(1, count), signs])


@cache
def _signs(device: torch.device) -> _Signs:
    columns, rows = _random_signs(_COLUMNS).to(device), _random_signs(_ROWS).to(device)
    return _Signs(columns, rows.repeat(1, 2), (rows[:, : _SMALL // _COLUMNS, None] * columns[:, None]).flatten(1))


def free_signs() -> None:
    _signs.cache_clear()


def _pieces(values: Tensor) -> Iterator[Tensor]:
    """Views, in the order of the flat tensor."""
    most = min(max(_SMALLEST_PIECE, values.numel() // _MOST_PIECES), (_ROWS - 2) * _COLUMNS)
    pending = [values]
    while pending:
        piece = pending.pop()
        if piece.numel() <= most:
            yield piece
        else:
            dim = next(dim for dim, size in enumerate(piece.shape) if size > 1)
            pending += piece.split(max(1, most * piece.shape[dim] // piece.numel()), dim)[::-1]


def _sums_of(piece: Tensor, offset: int, signs: _Signs) -> tuple[Tensor, Tensor]:
    """Its sum with its projections, and its norm. It begins at that offset in the flat tensor.

    Autocast leaves a product alone if that has an `out`.
    """
    if not offset and piece.numel() <= _SMALL:
        flat = piece.reshape(-1).float()
        return torch.mv(signs.first_values[:, : len(flat)], flat, out=flat.new_empty(0)), vector_norm(flat)
    first_row, lead = divmod(offset, _COLUMNS)
    count, first_row = math.ceil((lead + piece.numel()) / _COLUMNS), first_row % _ROWS
    rows = signs.rows.new_zeros(count, _COLUMNS)
    rows.view(-1)[lead : lead + piece.numel()].view(piece.shape).copy_(piece)
    by_column = torch.mm(signs.rows[:, first_row : first_row + count], rows, out=rows.new_empty(0))
    return by_column.mul_(signs.columns).sum(1), vector_norm(vector_norm(rows, dim=1))  # one long sum would be off


class Measurement(NamedTuple):
    """It stays on the tensor's device until `read`."""

    size: int
    sums: Tensor
    norm: Tensor
    checksum: Tensor


def readable(tensor: Tensor) -> Tensor | None:
    """Its values, if there are any that may be read now."""
    values = plain_values(tensor)
    return (
        values if values is not None and values.numel() and can_read(values) and not is_recording_cuda_graph() else None
    )


def measure(tensor: Tensor | None) -> Measurement | None:
    try:
        if tensor is None or (values := readable(tensor)) is None:
            return None
        with private.modes_off():  # or a counter of the user's would take our products for the model's
            signs, (first, *others) = _signs(values.device), _pieces(values)
            (sums, norm), offset = _sums_of(first, 0, signs), first.numel()
            for piece in others:
                more_sums, more_norm = _sums_of(piece, offset, signs)
                sums, norm, offset = sums + more_sums, norm.hypot(more_norm), offset + piece.numel()
            return Measurement(offset, sums, norm, sum_of_bits(values))
    except Exception as error:  # in a hook it would abort the user's pass
        forgive(error, "a tensor's numbers")
        return None


class Sums(NamedTuple):
    """A measurement that has been read."""

    size: int
    total: float
    projections: Sequence[float]
    squares: float
    checksum: int

    def summary(self, scale: float = 1.0, *, is_private: bool = False) -> Summary:
        """Of the tensor over `scale`. If it `is_private`, a few values get no figures at all."""
        count = min(_PROJECTIONS, self.size // _VALUES_PER_PROJECTION)
        if is_private and not count:
            return Summary(self.size)
        if not math.isfinite(self.squares + self.total):
            return Summary(self.size, "non-finite")
        norm, root = math.sqrt(self.squares), math.sqrt(self.size)
        if not norm:
            return Summary(self.size, 0.0)
        signature = tuple([round(projection / norm / UNIT) for projection in self.projections[:count]])
        rms, mean = float(f"{norm / root / scale:.7g}"), round(self.total / root / norm / UNIT)
        return Summary(self.size, rms, mean, signature, self.checksum % 2**16 if count else 0)


def read(measurements: Sequence[Measurement | None]) -> list[Sums | None]:
    """All at once."""
    taken = [one for one in measurements if one]
    if not taken:
        return [None] * len(measurements)
    rows = iter(joined(torch.stack, [one.sums for one in taken]).tolist())
    norms = iter(joined(torch.stack, [one.norm for one in taken]).tolist())
    checksums = iter(read_checksums([one.checksum for one in taken]))
    found: list[Sums | None] = []
    for one in measurements:
        row = next(rows) if one else []
        found.append(Sums(one.size, row[0], row[1:], next(norms) ** 2, next(checksums)) if one else None)
    return found


def read_checksums(checksums: Sequence[Tensor]) -> list[int]:
    return list(joined(torch.stack, checksums).tolist()) if checksums else []


def read_named(measurements: Mapping[str, Measurement | None]) -> dict[str, Sums]:
    return {name: sums for name, sums in zip(measurements, read(list(measurements.values()))) if sums}


def together(parts: Sequence[Sums]) -> Sums:
    """As of one tensor. Each part's projections get further signs, so that two can't change places unseen."""
    if len(parts) == 1:
        return parts[0]
    projections = [0.0] * _PROJECTIONS
    for position, part in enumerate(parts):
        signs = zlib.crc32(str(position).encode()) if position else 0
        for at, projection in enumerate(part.projections):
            projections[at] += -projection if signs >> at & 1 else projection
    size, total = sum(part.size for part in parts), sum(part.total for part in parts)
    return Sums(size, total, projections, sum(part.squares for part in parts), sum(part.checksum for part in parts))


def labels_of(values: Tensor) -> tuple[Labels | None, bool]:
    """None if they are not whole numbers. With whether they are few or alike enough to be found by trying."""
    with private.modes_off():
        sample = sample_of(values, _MOST_LABELS)
        if sample.is_floating_point() and bool(sample.frac().any()):
            return None, False
        labels = [int(label) for label in sample.tolist()]
    counts = Counter(labels)
    orders = math.lgamma(len(labels) + 1) - sum(math.lgamma(count + 1) for count in counts.values())
    bits_of_order = orders / math.log(2)
    bits = max(0, min(_MOST_BITS, int(bits_of_order / 2)))
    digest = int.from_bytes(hashlib.blake2b(repr(labels).encode(), digest_size=4).digest(), "little") % 2**bits
    ignored = sum(count for label, count in counts.items() if label < 0) / len(labels)
    return Labels(len(counts), round(ignored, 2), digest, bits), bits_of_order < _BITS_BEYOND_GUESSING
