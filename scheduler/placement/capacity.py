"""`berth capacity`: what is used, what would still fit, and what is stranded."""

from collections import Counter

import numpy as np

from scheduler.models.answers import Capacity, ResourceUse
from scheduler.models.shapes import ANY, DISK, Selector, Shape
from scheduler.models.views import HostView
from scheduler.placement.fleet import Fleet
from scheduler.placement.ranking import Ints
from scheduler.placement.rooms import Vector
from scheduler.placement.view import View

# Without a size to ask about, free room is judged against this many of the commonest recent sizes.
SIZES_CONSIDERED = 64


def capacity(view: View, shape: Shape | None, require: Selector = ()) -> Capacity:
    """Stranded is what would be left on each host after filling it with VMs of the given size.

    With no size, it is what would be left even by the recent size that uses most of that resource there.
    """
    fleet = view.fleet
    matching = fleet.matching(require)
    alive = [host for host, matches in zip(fleet.hosts, matching, strict=True) if matches and not host.dead]
    rows = np.flatnonzero(fleet.open & matching)
    free = fleet.unheld()[:, rows]
    needs = [shape.need] if shape else sorted(view.mix.published, key=view.mix.published.__getitem__, reverse=True)
    stranded, fits = free, 0
    for need in filter(None, map(fleet.vector, needs[:SIZES_CONSIDERED])):
        counts = _how_many(free, need)
        stranded = np.minimum(stranded, free - np.outer(need, counts))
        fits = int(counts.sum())
    if not shape:
        stranded = _spare_unrequested(fleet, stranded, free, {resource for need in needs for resource, _ in need})
    resources = {
        resource: ResourceUse(
            offered=sum(host.offered.get(resource, 0) for host in alive),
            used=sum(host.used.get(resource, 0) + host.foreign.get(resource, 0) for host in alive),
            free=int(free[index].sum()),
            stranded=int(stranded[index].sum()),
        )
        for index, resource in enumerate(fleet.resources)
    }
    if view.pools and DISK in resources:
        resources[DISK] = _disk_with_pools_once(view, alive, free, stranded, rows)
        if shape and (vector := fleet.vector(shape.need)) and (mib := dict(shape.need).get(DISK)):
            fits = _fits_within_pools(view, _how_many(free, vector), rows, mib)
    size = dict(shape.need) if shape else None
    return Capacity(int(matching.sum()), free.shape[1], resources, size, fits if shape else None)


def _disk_with_pools_once(view: View, alive: list[HostView], free: Ints, stranded: Ints, rows: Ints) -> ResourceUse:
    disk = view.fleet.resources.index(DISK)
    own = [host for host in alive if host.pool == ANY]
    pools = [view.pools[name] for name in {host.pool for host in alive} - {ANY}]
    unshared = [view.fleet.hosts[row].pool == ANY for row in rows]
    return ResourceUse(
        offered=sum(host.offered.get(DISK, 0) for host in own) + sum(pool.offered_mib for pool in pools),
        used=sum(host.used.get(DISK, 0) for host in own) + sum(pool.used_mib for pool in pools),
        free=int(free[disk, unshared].sum()) + sum(pool.free_mib for pool in pools),
        stranded=int(stranded[disk, unshared].sum()),
    )


def _fits_within_pools(view: View, counts: Ints, rows: Ints, disk_mib: int) -> int:
    by_pool: Counter[str] = Counter()
    for row, count in zip(rows.tolist(), counts.tolist(), strict=True):
        by_pool[view.fleet.hosts[row].pool] += count
    limits = {name: pool.free_mib // disk_mib for name, pool in view.pools.items()}
    return sum(min(count, limits.get(name, count)) for name, count in by_pool.items())


def _how_many(free: Ints, need: Vector) -> Ints:
    return np.asarray(np.min([free[index] // amount for index, amount in enumerate(need) if amount], axis=0))


def _spare_unrequested(fleet: Fleet, stranded: Ints, free: Ints, requested: set[str]) -> Ints:
    """A resource that nobody has asked for lately is stranded only on hosts that have no CPU or memory left."""
    unrequested = np.array([resource not in requested for resource in fleet.resources])
    return np.where(unrequested[:, None], free * (free[:2] == 0).any(axis=0), stranded)
