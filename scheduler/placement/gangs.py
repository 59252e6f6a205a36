"""Places all VMs of a gang, or none."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from scheduler.models.shapes import CPU, MEMORY, Request
from scheduler.placement.booker import Booker, total_need
from scheduler.placement.chooser import Chooser
from scheduler.placement.diagnosis import Blocker, quota_blocker
from scheduler.placement.fleet import Fleet
from scheduler.placement.policies import FirstFit
from scheduler.placement.ranking import Mask

# How many domains a gang with a `together` rule tries before it waits.
DOMAINS_TRIED = 8

Booked = list[tuple[Request, int]]


def book_gang(booker: Booker, members: Sequence[Request]) -> Booked | Blocker:
    """Members with the fewest choices go first. If the policy finds no way, first fit gets a try."""
    fleet, need = booker.fleet, total_need(members)
    if blocker := quota_blocker(booker.view.tenant(members[0].tenant), need, len(members)):
        return blocker
    if blocker := _too_few_domains(booker, members):
        return blocker
    if fleet.has_in_all(need):
        ordered = sorted(members, key=lambda request: _choosiness(fleet, request), reverse=True)
        if booked := _search(booker, ordered, booker.chooser) or _search(booker, ordered, Chooser(fleet, FirstFit, {})):
            return booked
    return _diagnose(booker, members)


def _too_few_domains(booker: Booker, members: Sequence[Request]) -> Blocker | None:
    """No amount of freed room helps such a gang, so only a new host or a set that loses a member wakes it."""
    fleet = booker.fleet
    apart = [sets[0] for request in members if (sets := booker.sets_of(request)) and sets[0][0].kind == "apart"]
    for (rule, placed), count in Counter(apart).items():
        unused = len(fleet.domains(rule.by).keys() - placed.counts.keys())
        if not rule.soft and count > unused:
            text = f"{count} of its VMs must be apart by {rule.by}, and the fleet has too few of those"
            return Blocker("gang", text, by_size=True, set_ids=(rule.set_id(members[0].tenant),))
    return None


def _choosiness(fleet: Fleet, request: Request) -> tuple[int, float]:
    shape = request.shape
    hosts = int(fleet.matching(shape.require).sum()) if shape.require else len(fleet)
    return -hosts, max(amount / max(1, fleet.total.get(resource, 0)) for resource, amount in shape.need)


def _search(booker: Booker, members: Sequence[Request], chooser: Chooser) -> Booked:
    avoid = np.zeros(len(booker.fleet), bool)
    for _ in range(DOMAINS_TRIED):
        booked: Booked = []
        for request in members:
            if (row := booker.choose(request, chooser, avoid)) is None:
                break
            booker.book(request, row)
            booked.append((request, row))
        else:
            return booked
        if not _undo(booker, booked, avoid):
            break
    return []


def _undo(booker: Booker, booked: Booked, avoid: Mask) -> bool:
    """Adds to `avoid` the domains in which the attempt began a `together` set. Returns whether there were any."""
    before = avoid.sum()
    for request, row in reversed(booked):
        for rule, members in booker.sets_of(request):
            if rule.kind == "together" and max(members.counts.values(), default=0) == 1:
                avoid |= members.home()
        booker.book(request, row, -1)
    return bool(avoid.sum() > before)


def _diagnose(booker: Booker, members: Sequence[Request]) -> Blocker:
    by_shape = {request.shape: request for request in members}
    set_ids = tuple({set_id for request in by_shape.values() for set_id in request.shape.set_ids(request.tenant)})
    for request in by_shape.values():
        if booker.choose(request, booker.chooser) is None:
            cause = booker.diagnose(request)
            text = f"its VM {request.id.partition('/')[2]} does not fit: {cause.text}"
            return replace(cause, code="gang", text=text, set_ids=set_ids)
    smallest = tuple((r, min(dict(shape.need)[r] for shape in by_shape)) for r in (CPU, MEMORY))
    text = f"no room was found for all {len(members)} of its VMs at once"
    return Blocker("gang", text, smallest, total=total_need(members), set_ids=set_ids)
