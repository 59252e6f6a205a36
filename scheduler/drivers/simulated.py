"""A driver whose guests exist only in memory, for demos and large tests."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from scheduler.drivers.protocol import DriverError
from scheduler.models.guests import Guest, GuestState, HostFacts, Marks, Order, Ticket

DEFAULT_FACTS = HostFacts(cpu=64, memory_mib=256 * 1024, disk_mib=4 * 2**20, arch="x86_64")


@dataclass
class World:
    """Simulated hosts that can migrate guests to each other."""

    hosts: dict[str, "SimulatedDriver"] = field(default_factory=dict)
    # The disk ids in each shared pool.
    pools: dict[str, set[str]] = field(default_factory=dict)


class SimulatedDriver:
    def __init__(self, name: str, world: World, facts: HostFacts = DEFAULT_FACTS) -> None:
        self.boot_time_s = self.failure_rate = 0.0
        self.disks = world.pools.setdefault(facts.shared_pool, set()) if facts.shared_pool else set()
        self.by_name: dict[str, Guest] = {}
        self._name, self._world, self._facts = name, world, facts
        self._running_from: dict[str, float] = {}
        self._chance = random.Random(name)
        world.hosts[name] = self

    def facts(self) -> HostFacts:
        return self._facts

    def watch(self, on_change: Callable[[], None]) -> None:
        """Its guests change only when asked to, or with time, which rounds notice."""

    def guests(self) -> list[Guest]:
        for name, guest in list(self.by_name.items()):
            if guest.state is GuestState.STARTING and self._running_from[name] <= time.monotonic():
                self.set_state(name, GuestState.RUNNING)
        return list(self.by_name.values())

    def set_state(self, name: str, state: GuestState) -> None:
        self.by_name[name] = replace(self.by_name[name], state=state)

    def prepare(self, order: Order) -> None:
        if not order.disk_exists:
            self.disks.add(order.disk_id)

    def boot(self, order: Order) -> None:
        if self._chance.random() < self.failure_rate:
            raise DriverError("simulated failure")
        self._running_from[self._define(order, GuestState.STARTING)] = time.monotonic() + self.boot_time_s

    def _define(self, order: Order, state: GuestState) -> str:
        adopted = (guest.name for guest in self.by_name.values() if guest.marks == order.marks)
        name = next(adopted, order.uid) if order.adopted else order.uid
        self.by_name[name] = Guest(name, state, order.cpu, order.memory_mib, order.marks)
        return name

    def stop(self, guest: Guest, *, force: bool) -> None:
        self.set_state(guest.name, GuestState.OFF if force else GuestState.SHUT_DOWN)

    def reboot(self, guest: Guest, *, force: bool) -> None:
        """Nothing of a simulated guest would show it."""

    def remove(self, guest: Guest) -> None:
        self.by_name.pop(guest.name, None)
        self._running_from.pop(guest.name, None)

    def destroy_disk(self, disk_id: str) -> None:
        self.disks.discard(disk_id)

    def disk_location(self, disk_id: str) -> str | None:
        return f"simulated:{disk_id}" if disk_id in self.disks else None

    def console(self, guest: Guest, most_bytes: int) -> str:
        return ""

    def adopt(self, guest: Guest, marks: Marks) -> None:
        self.by_name[guest.name] = replace(guest, marks=marks)

    def receive(self, order: Order) -> Ticket:
        if not self._facts.shared_pool:
            self.disks.add(order.disk_id)
        return {"host": self._name}

    def migrate(self, guest: Guest, order: Order, ticket: Ticket) -> None:
        destination = self._world.hosts.get(ticket["host"])
        if destination is None or self._chance.random() < destination.failure_rate:
            raise DriverError("simulated failure to reach the destination")
        self.set_state(guest.name, GuestState.MIGRATED)
        destination._define(order, GuestState.RUNNING)

    def cancel_migration(self, guest: Guest) -> None:
        """A simulated migration takes no time."""

    def close(self) -> None:
        """It holds nothing but memory."""
