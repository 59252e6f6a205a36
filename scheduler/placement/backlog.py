"""The lots, and which of them are worth reading.

Each worker works this out from the log of changes, so no wake-up can be lost: a lot that a worker knows
nothing about is awake.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from scheduler.models.records import Tenant
from scheduler.models.shapes import Amounts, Selector
from scheduler.models.views import Line, Lot
from scheduler.placement.diagnosis import Blocker, quota_blocker
from scheduler.placement.fleet import Fleet

LOTS_PER_TENANT = 64


class _Gains:
    """Tests blockers against the hosts that have gained."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        rows = np.fromiter(fleet.gained, np.int64)
        self._rows = rows[fleet.open[rows]]
        self._amounts = {False: fleet.free[:, self._rows], True: fleet.capacity[:, self._rows]}
        self._most = {
            by_size: dict(zip(fleet.resources, amounts.max(axis=1, initial=0).tolist(), strict=True))
            for by_size, amounts in self._amounts.items()
        }
        self._answers: dict[tuple[Amounts, bool, Selector], bool] = {}

    def lift(self, blocker: Blocker) -> bool:
        most = self._most[blocker.by_size]
        if blocker.vms or any(most.get(resource, 0) < amount for resource, amount in blocker.amounts):
            return False
        key = blocker.amounts, blocker.by_size, blocker.require
        if key not in self._answers:
            hosts = self._fleet.covers(self._amounts[blocker.by_size], blocker.amounts)
            if blocker.require:
                hosts &= self._fleet.matching(blocker.require)[self._rows]
            self._answers[key] = bool(hosts.any())
        return self._answers[key]


class Backlog:
    def __init__(self) -> None:
        self.lots: dict[str, Lot] = {}
        self.blockers: dict[str, Blocker] = {}
        self._awake: set[str] = set()

    def update(self, lots: Mapping[str, Lot | None]) -> None:
        for lot_id, lot in lots.items():
            if lot is None:
                self.lots.pop(lot_id, None)
                self.blockers.pop(lot_id, None)
                self._awake.discard(lot_id)
                continue
            self.lots[lot_id] = lot
            blocker = self.blockers.get(lot_id)
            # A gang changes with its members. Another worker may have stored a reason from an older view.
            if blocker is None or lot.gang or blocker.reason != lot.reason:
                self._wake(lot_id)

    def put_to_sleep(self, blockers: Mapping[str, Blocker]) -> None:
        self.blockers.update(blockers)
        self._awake.difference_update(blockers)

    def forget_unstored(self) -> None:
        """Drops the blockers of lots that were never made, because their VMs went away first."""
        if len(self.blockers) > len(self.lots) - len(self._awake):
            self.blockers = {lot_id: blocker for lot_id, blocker in self.blockers.items() if lot_id in self.lots}

    def wake_where(self, test: Callable[[Blocker], object]) -> None:
        for lot_id in [lot_id for lot_id, blocker in self.blockers.items() if test(blocker)]:
            self._wake(lot_id)

    def wake_within_quota(self, tenants: Mapping[str, Tenant]) -> None:
        """`tenants` are those whose usage has fallen or whose quota has changed."""
        for lot_id, blocker in list(self.blockers.items()):
            tenant = tenants.get(self.lots[lot_id].tenant)
            if tenant and blocker.vms and quota_blocker(tenant, blocker.amounts, blocker.vms) != blocker:
                self._wake(lot_id)

    def _wake(self, lot_id: str) -> None:
        self.blockers.pop(lot_id, None)
        self._awake.add(lot_id)

    def to_read(self, fleet: Fleet, batch: int) -> tuple[list[tuple[Lot, int]], list[Line]]:
        """Each tenant's first awake lots, with how many VMs to read, and an empty Line where more lots follow."""
        if not fleet.gained and not self._awake:
            return [], []
        gains = _Gains(fleet) if fleet.gained else None
        awake: dict[str, list[Lot]] = defaultdict(list)
        unread: dict[str, Line] = {}
        candidates = self.lots.values() if gains else [self.lots[lot_id] for lot_id in self._awake]
        for lot in sorted(candidates, key=lambda lot: lot.head_rank):
            if lot.tenant in unread or not (lot.id in self._awake or (gains and gains.lift(self.blockers[lot.id]))):
                continue
            if len(awake[lot.tenant]) == LOTS_PER_TENANT:
                unread[lot.tenant] = Line(lot.tenant, [], lot.head_rank)
            else:
                awake[lot.tenant].append(lot)
                self._wake(lot.id)
        if not unread:
            fleet.gained.clear()

        lots = [lot for tenant_lots in awake.values() for lot in tenant_lots]
        share = max(2, batch // max(1, len(lots)))
        wanted, gang_budget, left_out = [], batch, []
        for lot in lots:
            if not lot.gang:
                wanted.append((lot, share))
            elif gang_budget > 0 or lot is awake[lot.tenant][0]:
                wanted.append((lot, lot.size))
                gang_budget -= lot.size
            else:
                left_out.append(Line(lot.tenant, [], lot.head_rank))
        return wanted, [*unread.values(), *left_out]
