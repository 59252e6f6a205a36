"""Groups hosts that look alike to a policy, so that the cost of a choice follows variety, not fleet size.

A room is a combination of free amounts and kind of host. Rooms never change, so a score, once computed, stays
right: a host that takes a VM just moves to another room.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from scheduler.placement.ranking import RULED_OUT, Ints, Mask

Vector = tuple[int, ...]

# The room of every host that can take nothing. It has no list of members.
CLOSED = 0
_LEAST_SLOTS = 1024


class HostKind(NamedTuple):
    capacity: Vector
    # One of the fleet's few largest hosts.
    largest: bool
    # Late with its heartbeats, or failing its starts.
    doubtful: bool


class Rooms:
    def __init__(self, hosts: int, resources: int) -> None:
        self.room_of = np.zeros(hosts, np.intp)
        # Goes up when rooms are renumbered, which voids every array indexed by room.
        self.generation = 0
        self._resources = resources
        self._allocate(_LEAST_SLOTS)

    def _allocate(self, slots: int) -> None:
        self.free: Ints = np.zeros((self._resources, slots), np.int64)
        self.capacity: Ints = np.zeros((self._resources, slots), np.int64)
        self.largest: Mask = np.zeros(slots, bool)
        self.doubtful: Mask = np.zeros(slots, bool)
        # The lowest row in each room; RULED_OUT for a room that is empty.
        self.first_row: Ints = np.full(slots, RULED_OUT, np.int64)
        self.count = 1
        self._numbers: dict[tuple[Vector, HostKind], int] = {}
        # Negated and sorted, so that the lowest row, which is the one that gets chosen, leaves from the end.
        self._members: list[list[int]] = [[]]

    def move(self, row: int, free: Vector | None, kind: HostKind) -> None:
        """`free` is None for a host that can take nothing."""
        room = CLOSED if free is None else self._numbers.get((free, kind)) or self._add(free, kind)
        old = self.room_of.item(row)
        if old == room:
            return
        self.room_of[row] = room
        if old != CLOSED:
            members = self._members[old]
            del members[bisect_left(members, -row)]
            self.first_row[old] = -members[-1] if members else RULED_OUT
        if room != CLOSED:
            members = self._members[room]
            insort(members, -row)
            self.first_row[room] = -members[-1]

    def _add(self, free: Vector, kind: HostKind) -> int:
        if self.count == len(self.first_row):
            self._compact()
        room = self._numbers[free, kind] = self.count
        self.count += 1
        self._members.append([])
        self.free[:, room], self.capacity[:, room] = free, kind.capacity
        self.largest[room], self.doubtful[room] = kind.largest, kind.doubtful
        return room

    def _compact(self) -> None:
        """Drops the empty rooms."""
        kept = [(key, room, self._members[room]) for key, room in self._numbers.items() if self._members[room]]
        old_rooms = [CLOSED, *(room for _, room, _ in kept)]
        old_arrays = self.free, self.capacity, self.largest, self.doubtful, self.first_row
        renumbered = np.zeros(self.count, np.intp)
        renumbered[old_rooms] = np.arange(len(old_rooms))

        self._allocate(max(_LEAST_SLOTS, 2 * len(old_rooms)))
        self.count = len(old_rooms)
        new_arrays = self.free, self.capacity, self.largest, self.doubtful, self.first_row
        for new, old in zip(new_arrays, old_arrays, strict=True):
            new[..., : self.count] = old[..., old_rooms]
        self._numbers = {key: room for room, (key, _, _) in enumerate(kept, start=1)}
        self._members += [members for _, _, members in kept]
        self.room_of = renumbered[self.room_of]
        self.generation += 1
