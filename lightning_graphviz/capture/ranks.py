"""Compares a few weights with another rank's through the process group's store. No rank waits for another."""

import math
import os
import struct
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, distributed, nn

from ..values.measurements import Episode
from . import private
from .interruptions import optional
from .norms import Readings, joined
from .updates import samples_of

_MOST_PARAMETERS, _VALUES = 256, 4
_MOST_AWAITED = 8  # steps of which the other rank has said nothing yet
_APART = 0.01  # of the way that the weights have come. Devices of two kinds may round their updates differently
_runs: Counter[int] = Counter()  # of each model's outline in this process, as the store outlives a run

DDP = nn.parallel.DistributedDataParallel


def _some(names: list[str]) -> list[str]:
    return names[:: len(names) // _MOST_PARAMETERS + 1]


class RankCheck:
    """The group's first two ranks tell their weights. All compare with the first, and it with the second."""

    def __init__(self, ddp: DDP, parameters: Mapping[str, Tensor]) -> None:
        self.episode: Episode | None = None
        self._ddp, ranks = ddp, distributed.get_process_group_ranks(ddp.process_group)
        kept_equal = {id(one) for name, one in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore}
        names = [name for name, one in parameters.items() if id(one) in kept_equal and type(one) is nn.Parameter]
        names = list(samples_of({name: parameters[name] for name in names}, 1))  # those that can be read
        # DDP leaves a frozen weight alone for good, so one that is unfrozen later drifts apart.
        trained = _some([name for name in names if parameters[name].requires_grad])
        frozen = _some([name for name in names if not parameters[name].requires_grad])
        self._parameters = {name: parameters[name] for name in trained + frozen}
        self._is_off = len(ranks) < 2 or not trained or not private.averages_every_gradient(ddp)
        self._rank = distributed.get_rank()
        self._tells, self._other = self._rank in ranks[:2], ranks[0]
        if self._rank == ranks[0]:
            self._other = ranks[min(1, len(ranks) - 1)]
        outline = zlib.crc32(repr((ranks, [(name, one.shape) for name, one in self._parameters.items()])).encode())
        _runs[outline] += 1
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._key = f"lightning_graphviz/{restarts}/{outline}/{_runs[outline]}"
        self._was_synced = True
        self._first: list[float] = []
        self._awaited: dict[int, list[float]] = {}
        self._differing: list[tuple[int, list[str]]] = []  # the steps in a row, with their parameters

    def backward_begins(self) -> None:
        self._was_synced = self._ddp.require_backward_grad_sync

    def optimizer_stepped(self) -> None:
        """A step on gradients that were kept from the other ranks is local SGD, whose ranks differ on purpose."""
        if not self._was_synced:
            self._is_off, self.episode = True, None

    def look(self, step: int, readings: Readings) -> None:
        samples = {} if self._is_off else samples_of(self._parameters, _VALUES)
        if samples and len(samples) == len(self._parameters):
            values = joined(torch.cat, [sample.float() for sample in samples.values()])
            readings.ask(values, partial(self._tell, step))

    def _tell(self, step: int, values: list[float]) -> None:
        self._first = self._first or values
        self._awaited = dict([*self._awaited.items(), (step, values)][-_MOST_AWAITED:])
        if self._tells:
            with optional("telling the other ranks"):
                private.group_store().set(f"{self._key}/{step}/{self._rank}", struct.pack(f"{len(values)}f", *values))
        self.compare()

    def compare(self) -> None:
        """At each step that the other rank has told of by now."""
        with optional("comparing the ranks"):
            for step in list(self._awaited):
                key = f"{self._key}/{step}/{self._other}"
                if not self._is_off and private.group_store().check([key]):
                    ours = self._awaited.pop(step)
                    self._note(step, ours, struct.unpack(f"{len(ours)}f", private.group_store().get(key)))

    def _note(self, step: int, ours: Sequence[float], theirs: Sequence[float]) -> None:
        names, start = [], 0
        for name, parameter in self._parameters.items():
            part = slice(start, start := start + min(_VALUES, parameter.numel()))
            apart, way = math.dist(ours[part], theirs[part]), math.dist(ours[part], self._first[part])
            if parameter.requires_grad and apart > _APART * way:
                names.append(name)
        self._differing = [*self._differing[:1], (step, names)] if names else []
        if not names:
            self.episode = None
        elif len(self._differing) > 1 and self.episode is None:
            is_first = private.group_store().add(f"{self._key}/told", 1) == 1  # so that not every rank warns
            if is_first or self._tells:
                everything = len(names) == sum(one.requires_grad for one in self._parameters.values())
                since = self._differing[0][0]
                self.episode = Episode("apart", () if everything else tuple(names), since, cause=str(self._other))
