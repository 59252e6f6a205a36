"""Queue order: recovery, then weighted fair share between tenants, then priority, then arrival."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from heapq import heapify, heappop, heappush, heapreplace

from scheduler.models.shapes import Rank, Request
from scheduler.models.views import Line


class _TenantQueue:
    """Merges one tenant's lines. A line's unread rest stands in the merge as one entry, past its last request."""

    def __init__(self, lines: Sequence[Line], closed_lots: Container[str | None]) -> None:
        self._lines, self._closed_lots = lines, closed_lots
        self._heap = [(rank, index, 0) for index, line in enumerate(lines) if (rank := self._rank_at(line, 0))]
        heapify(self._heap)

    @staticmethod
    def _rank_at(line: Line, position: int) -> Rank | None:
        return line.requests[position].rank if position < len(line.requests) else line.next_rank

    def next_rank(self) -> Rank | None:
        while self._heap and self._lines[self._heap[0][1]].lot in self._closed_lots:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def take(self) -> tuple[Line, Request] | None:
        """None if the next request has not been read. A gang goes as one, at the turn of its first member."""
        _, index, position = self._heap[0]
        line = self._lines[index]
        if position == len(line.requests):
            return None
        if not line.gang and (rank := self._rank_at(line, position + 1)):
            heapreplace(self._heap, (rank, index, position + 1))
        else:
            heappop(self._heap)
        return line, line.requests[position]


class Turns:
    """Yields requests in queue order. The caller books each before taking the next, so shares are always current."""

    def __init__(
        self, lines: Sequence[Line], share: Callable[[str], float], closed_lots: Container[str | None]
    ) -> None:
        by_tenant = defaultdict(list)
        for line in lines:
            by_tenant[line.tenant].append(line)
        self._queues = {tenant: _TenantQueue(own, closed_lots) for tenant, own in by_tenant.items()}
        self._share = share
        # Whether the turns ended at a request that has not been read.
        self.cut_short = False

    def __iter__(self) -> Iterator[tuple[Line, Request]]:
        waiting: list[tuple[bool, float, int, str]] = []

        def line_up(tenant: str) -> None:
            if rank := self._queues[tenant].next_rank():
                share = self._share(tenant) if len(self._queues) > 1 else 0.0
                heappush(waiting, (not rank.recovering, share, rank.arrival, tenant))

        for tenant in self._queues:
            line_up(tenant)
        served = set()
        while waiting:
            new_work, _, _, tenant = heappop(waiting)
            # Past the cut, each tenant still gets one turn, so that a flood cannot shut it out of pass after pass.
            if self.cut_short and tenant in served:
                continue
            if turn := self._queues[tenant].take():
                served.add(tenant)
                yield turn
                line_up(tenant)
            else:
                self.cut_short = True
                if not new_work:
                    return
