"""Sums up a tensor in a few figures, which are the same whatever its dtype, its device and its layout in memory."""

import hashlib
import math
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..values.numbers import UNIT, Labels, Summary
from . import private
from .interruptions import forgive
from .norms import can_read, is_recording_cuda_graph, joined, pieces_of, plain_values, sum_of_bits
from .updates import sample_of

# A flat tensor is seen as rows. Each projection gives a value the sign of its row times that of its column.
_WIDTH = 1021  # a prime, so that no dimension of a tensor falls into step with it
_PROJECTIONS = 8  # they estimate a difference within a factor of about two
_VALUES_PER_PROJECTION = 8  # so that the values can't be solved for
_SMALLEST_PIECE, _LARGEST_PIECE, _MOST_PIECES = 5 * _WIDTH, (_WIDTH - 1) * _WIDTH, 64
_FIRST_LABELS, _MOST_LABELS = 64, 2**14  # that are looked at
_CHECKSUMS = 65_521  # a prime, so that every bit counts
_MOST_BITS = 24
_BITS_BEYOND_GUESSING = 256


@cache
def _signs(device: torch.device) -> Tensor:
    """For each row or column: a one for the sum, and a sign for each projection. They are from no generator."""
    noise = hashlib.shake_128(b"signs").digest(_WIDTH * (1 + _PROJECTIONS))
    signs = torch.frombuffer(bytearray(noise), dtype=torch.int8).bitwise_and_(1).view(_WIDTH, -1)
    signs[0] = signs[:, 0] = 1
    return signs.mul_(2).sub_(1).to(device)


def free_signs() -> None:
    _signs.cache_clear()


def _needs_no_copy(values: Tensor) -> bool:
    return values.dtype is torch.float32 and values.is_contiguous()


def _pieces(values: Tensor) -> Sequence[Tensor]:
    """In the order of the flat tensor. What has to be copied is a small share of it."""
    size = values.numel()
    least = _SMALLEST_PIECE if values.is_cpu else _LARGEST_PIECE  # on an accelerator ops cost more, and memory less
    if size > least and _needs_no_copy(values):
        whole_rows, rest = values.view(-1).split([size - size % _WIDTH, size % _WIDTH])
        return [*whole_rows.split(_LARGEST_PIECE), rest]
    return pieces_of(values, min(max(least, size // _MOST_PIECES), _LARGEST_PIECE))


def _project(piece: Tensor, offset: int, signs: Tensor) -> tuple[Tensor, Tensor]:
    """The sums and the norm of a piece that begins at `offset` in its tensor.

    Autocast leaves a product alone if that has an `out`.
    """
    size = piece.numel()
    if not offset and size <= _WIDTH:  # as many tensors are, for which this is twice as quick
        flat = piece.reshape(-1).float()
        return torch.mv(signs[:size].T, flat, out=signs.new_empty(1 + _PROJECTIONS)), vector_norm(flat)
    row, column = divmod(offset % _WIDTH**2, _WIDTH)
    count = math.ceil((column + size) / _WIDTH)
    if size == count * _WIDTH and _needs_no_copy(piece):
        rows = piece.view(count, _WIDTH)
    else:
        rows = signs.new_zeros(count, _WIDTH)
        rows.view(-1)[column : column + size].view(piece.shape).copy_(piece)
    row_signs = signs[row : row + count] if row + count <= _WIDTH else signs.roll(-row, 0)[:count]
    by_row = torch.mm(rows, signs, out=torch.empty_like(row_signs))
    return by_row.mul_(row_signs).sum(0), vector_norm(vector_norm(rows, dim=1))  # one long sum would be off


def _sums_and_norm(values: Tensor) -> tuple[Tensor, Tensor]:
    first, *others = _pieces(values)
    signs = _signs(values.device).float()  # kept as floats, they would show in a small model's peak of memory
    sums, norm = _project(first, 0, signs)
    offset = first.numel()
    for piece in others:
        more_sums, more_norm = _project(piece, offset, signs)
        sums += more_sums
        norm.hypot_(more_norm)
        offset += piece.numel()
    return sums, norm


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
            return Measurement(values.numel(), *_sums_and_norm(values), sum_of_bits(values))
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
        return Summary(self.size, rms, mean, signature, self.checksum % _CHECKSUMS if count else 0)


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
        if values.is_floating_point() and bool(sample_of(values, _FIRST_LABELS).frac().any()):
            return None, False
        labels = (values.flatten() if values.numel() <= _MOST_LABELS else sample_of(values, _MOST_LABELS)).tolist()
    if not all(label % 1 == 0 for label in labels):
        return None, False
    labels = list(map(int, labels))
    counts = Counter(labels)
    orders = math.lgamma(len(labels) + 1) - sum(math.lgamma(count + 1) for count in counts.values())
    bits_of_order = orders / math.log(2)
    bits = max(0, min(_MOST_BITS, int(bits_of_order / 2)))
    digest = int.from_bytes(hashlib.blake2b(repr(labels).encode(), digest_size=4).digest(), "little") % 2**bits
    ignored = sum(count for label, count in counts.items() if label < 0) / len(labels)
    return Labels(len(counts), round(ignored, 2), digest, bits), bits_of_order < _BITS_BEYOND_GUESSING
