"""Policies score the hosts on which a VM fits. Rules and ties are not their business."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from scheduler.models.errors import InvalidRequestError
from scheduler.models.shapes import DISK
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

    def __init__(self, sizes: Ints, weights: Floats) -> None:
        """`sizes` is (resources, shapes)."""
        demand = (sizes > 0) @ weights
        others = [int(r) for r in np.argsort(-demand, kind="stable") if r > 1 and demand[r] > 0]
        self._levels = {r: self._thin(sizes[r], self.CPU_AND_MEMORY_LEVELS) for r in (0, 1)}
        self._levels |= {r: self._thin(sizes[r], self.OTHER_LEVELS) for r in others[: self.OTHER_RESOURCES]}

        fitting = np.zeros([len(levels) + 1 for levels in self._levels.values()])
        cells = tuple(
            np.where(sizes[r] > 0, levels.searchsorted(sizes[r]) + 1, 0) for r, levels in self._levels.items()
        )
        np.add.at(fitting, cells, weights)
        for axis in range(fitting.ndim):
            fitting = fitting.cumsum(axis)
        self._table = 1 - fitting / weights.sum() if len(weights) else fitting

    @staticmethod
    def _thin(amounts: Ints, most: int) -> Ints:
        levels = np.unique(amounts[amounts > 0])
        return levels if len(levels) <= most else levels[np.linspace(0, len(levels) - 1, most).astype(int)]

    def __call__(self, free: Ints) -> Floats:
        return np.asarray(
            self._table[tuple([levels.searchsorted(free[r], "right") for r, levels in self._levels.items()])]
        )


class Pack:
    """The host where waste grows least; docs/placement.md gives the formula."""

    TIGHTNESS = 0.05
    # Tiers above any difference in waste: the largest hosts, and hosts with special resources that the VM does not use.
    WASTE_LIMIT, LARGEST, SPECIAL, MOST_SPECIAL = 127, 256, 512, 6

    def __init__(self, fleet: Fleet, mix: Mix) -> None:
        known = [(vector, weight) for need, weight in mix.items() if (vector := fleet.vector(need))]
        sizes = np.array([vector for vector, _ in known], np.int64).reshape(len(known), len(fleet.resources)).T
        # A resource that nobody asks for cannot be wasted.
        counted = sizes.any(axis=1)
        counted[:2] = True
        self._scale = counted / fleet.mean_host
        self._imbalance = np.zeros(len(counted))
        self._imbalance[:2] = self._scale[0], -self._scale[1]
        self._unusable = UnusableShare(sizes, np.array([weight for _, weight in known]) * (self._scale @ sizes))
        self._special = [r for r, name in enumerate(fleet.resources) if r > 1 and name != DISK]

    def score(self, need: Ints, candidates: Candidates) -> Floats:
        count = len(candidates.largest)
        before_and_after = np.concatenate((candidates.free, candidates.free - need), axis=1)
        size = self._scale @ before_and_after
        waste = self._unusable(before_and_after) * size + np.abs(self._imbalance @ before_and_after)
        growth = waste[count:] - waste[:count] + self.TIGHTNESS * size[count:]
        score = np.maximum(np.minimum(growth, self.WASTE_LIMIT), -self.WASTE_LIMIT) + self.LARGEST * candidates.largest
        if unwanted := [r for r in self._special if not need[r, 0]]:
            score += self.SPECIAL * np.minimum((candidates.capacity[unwanted] > 0).sum(axis=0), self.MOST_SPECIAL)
        return np.asarray(score)


PolicyFactory = Callable[[Fleet, Mix], Policy]

POLICIES: dict[str, PolicyFactory] = {"pack": Pack, "spread": Spread, "first-fit": FirstFit}


def policy_named(name: str) -> PolicyFactory:
    if name not in POLICIES:
        raise InvalidRequestError(f"policy: must be one of {', '.join(POLICIES)}, not {name!r}")
    return POLICIES[name]
