"""Learns the sizes of recent requests, from arrivals only.

Policies see just the published mix, which is stored in Redis, so that every worker, and `whatif`, scores alike.
"""

import heapq
from collections import Counter

from scheduler.models.shapes import Amounts
from scheduler.models.views import Mix

# A request's weight falls by e over this many arrivals. A shorter memory chases bursts, and turns more VMs away.
MEMORY_ARRIVALS = 32768
MOST_SHAPES = 1024
# Publishing voids all cached scores, so it is done less often as the mix settles.
LONGEST_PERIOD = 1024


class RequestMix:
    def __init__(self) -> None:
        self._recent: Counter[Amounts] = Counter()
        self._arrivals = 0
        self.adopt({})

    def adopt(self, mix: Mix) -> None:
        self.published = mix
        self._period = min(LONGEST_PERIOD, sum(mix.values()) / 8)

    def sizes(self) -> set[Amounts]:
        return self.published.keys() | self._recent.keys()

    def observe(self, need: Amounts) -> bool:
        """Returns whether a new mix was published."""
        self._recent[need] += 1
        self._arrivals += 1
        if self._arrivals < self._period:
            return False
        decay = 1 - self._arrivals / MEMORY_ARRIVALS
        weights = {size: weight * decay for size, weight in self.published.items()}
        for size, count in self._recent.items():
            weights[size] = weights.get(size, 0) + count
        self.adopt(dict(heapq.nlargest(MOST_SHAPES, weights.items(), key=lambda item: item[1])))
        self._recent.clear()
        self._arrivals = 0
        return True
