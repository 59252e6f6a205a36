"""Policies score the hosts on which a VM fits. Rules and ties are not their business."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from scheduler.models.errors import InvalidRequestError
from scheduler.models.views import Mix
from scheduler.placement.fleet import Fleet
from scheduler.placement.ranking import Floats, Ints, Mask


class Candidates(NamedTuple):
    """`free` and `capacity` are (resources, candidates) int64, in the order of `Fleet.resources`."""

    free: Ints
    capacity: Ints
    largest: Mask


class Policy(Protocol):
    def score(self, need: Ints, candidates: Candidates) -> Floats:
        """One score for each candidate, within ±SCORE_LIMIT; lowest wins, then the host registered first.

        `need` is (resources, 1). Scores are cached, so equal arguments must give equal scores.
        """
        ...


class FirstFit:
    def __init__(self, fleet: Fleet, mix: Mix) -> None:
        pass

    def score(self, need: Ints, candidates: Candidates) -> Floats:
        return np.zeros(len(candidates.largest))


class Spread:
    """The least loaded host: the one whose busiest resource, of those the VM uses, is least used."""

    def __init__(self, fleet: Fleet, mix: Mix) -> None:
        pass

    def score(self, need: Ints, candidates: Candidates) -> Floats:
        wanted = need[:, 0] > 0
        load = 1 - candidates.free[wanted] / candidates.capacity[wanted]
        # Among equally loaded hosts, the one that the VM loads least.
        added = need[wanted] / candidates.capacity[wanted]
        return np.asarray(1000 * load.max(axis=0) + 0.1 * added.max(axis=0))


class UnusableShare:
    """The share of recent requests, weighted by size, that would not fit into given free amounts.

    It is read from a cumulative table over the sizes requested, so that its cost does not grow with their number.
    """

    CPU_AND_MEMORY_LEVELS, OTHER_LEVELS, OTHER_RESOURCES = 48, 4, 3
    # Free amounts are rounded down to this many bits of the largest size, which lets a look-up replace a search.
    PRECISION_BITS = 13

    def __init__(self, sizes: Ints, weights: Floats) -> None:
        """`sizes` is (resources, shapes)."""
        demand = (sizes > 0) @ weights
        others = [int(r) for r in np.argsort(-demand, kind="stable") if r > 1 and demand[r] > 0]
        axes = {r: self._thin(sizes[r], self.CPU_AND_MEMORY_LEVELS) for r in (0, 1)}
        axes |= {r: self._thin(sizes[r], self.OTHER_LEVELS) for r in others[: self.OTHER_RESOURCES]}

        fitting = np.zeros([len(levels) + 1 for levels in axes.values()])
        cells = tuple(np.where(sizes[r] > 0, levels.searchsorted(sizes[r]) + 1, 0) for r, levels in axes.items())
        np.add.at(fitting, cells, weights)
        for axis in range(fitting.ndim):
            fitting = fitting.cumsum(axis)
        table = 1 - fitting / weights.sum() if len(weights) else fitting
        self._table: Floats = table.ravel()

        # For each axis: its resource, the bits to drop from an amount, and the offset in the table of what is left.
        self._lookups: list[tuple[int, int, Ints]] = []
        stride = table.size
        for r, levels in axes.items():
            stride //= len(levels) + 1
            top = int(levels.max(initial=0))
            shift = max(0, top.bit_length() - self.PRECISION_BITS)
            amounts = np.arange((top >> shift) + 2) << shift
            self._lookups.append((r, shift, levels.searchsorted(amounts, "right") * stride))

    @staticmethod
    def _thin(amounts: Ints, most: int) -> Ints:
        levels = np.unique(amounts[amounts > 0])
        return levels if len(levels) <= most else levels[np.linspace(0, len(levels) - 1, most).astype(int)]

    def __call__(self, free: Ints) -> Floats:
        first, *others = [
            offsets.take(free[r] >> shift if shift else free[r], mode="clip") for r, shift, offsets in self._lookups
        ]
        share: Floats = self._table.take(sum(others, first))
        return share


class Pack:
    """The host where waste grows least; docs/placement.md gives the formula."""

    # Cores left without memory are lost to every request, so they far outweigh room that only some cannot use.
    STRANDING = 64.0
    # From about 0.25 up, small VMs break into the last gaps that large ones could use, rather than open an empty host.
    TIGHTNESS = 0.15
    # Tiers above any difference in waste: the largest hosts, and hosts with special resources that the VM does not use.
    WASTE_LIMIT, LARGEST, SPECIAL, MOST_SPECIAL = 127.0, 256.0, 512.0, 6

    def __init__(self, fleet: Fleet, mix: Mix) -> None:
        sizes, counts = self._servable(fleet, mix)
        # A resource that nobody asks for cannot be wasted.
        counted = np.asarray(sizes.any(axis=1))
        counted[:2] = True
        scale = counted / fleet.mean_host
        cpu, memory = sizes[:2] @ counts if len(counts) else fleet.mean_host[:2]
        # The free cores beyond those that the free memory can serve, at the ratio that requests have asked for.
        spare_cpu = np.zeros(len(scale))
        spare_cpu[:2] = scale[0], -scale[0] * cpu / memory
        self._measures = np.array([scale, self.TIGHTNESS * scale, self.STRANDING * spare_cpu])
        # The root gives rare shapes a say: they are the first to be turned away.
        self._unusable = UnusableShare(sizes, np.sqrt(counts) * (scale @ sizes))
        self._special = fleet.special

    @staticmethod
    def _servable(fleet: Fleet, mix: Mix) -> tuple[Ints, Floats]:
        """Sizes, as (resources, shapes), and their counts. One absurd request must not skew the rest."""
        known = [(vector, count) for need, count in mix.items() if count > 0 and (vector := fleet.vector(need))]
        sizes = np.array([vector for vector, _ in known], np.int64).reshape(len(known), len(fleet.resources)).T
        servable = (sizes <= fleet.capacity.max(axis=1, initial=0, keepdims=True)).all(axis=0)
        return sizes[:, servable], np.array([count for _, count in known], np.float64)[servable]

    def score(self, need: Ints, candidates: Candidates) -> Floats:
        free, capacity, largest = candidates
        count = len(largest)
        before_and_after = np.concatenate((free, free - need), axis=1)
        measures = self._measures.dot(before_and_after)
        waste = self._unusable(before_and_after)
        waste *= measures[0]
        waste += np.maximum(measures[2], 0.0)
        score: Floats = waste[count:] - waste[:count]
        score += measures[1, count:]
        score = np.maximum(np.minimum(score, self.WASTE_LIMIT), -self.WASTE_LIMIT)
        score[largest] += self.LARGEST
        if unwanted := [r for r in self._special if not need[r, 0]]:
            score += self.SPECIAL * np.minimum((capacity[unwanted] > 0).sum(axis=0), self.MOST_SPECIAL)
        return score


PolicyFactory = Callable[[Fleet, Mix], Policy]

POLICIES: dict[str, PolicyFactory] = {"pack": Pack, "spread": Spread, "first-fit": FirstFit}


def policy_named(name: str) -> PolicyFactory:
    if name not in POLICIES:
        raise InvalidRequestError(f"policy: must be one of {', '.join(POLICIES)}, not {name!r}")
    return POLICIES[name]
