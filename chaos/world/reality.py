"""The machines and disks that exist, and the passing of time."""

import random
import sched
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from chaos.ledger import Ledger
from scheduler.models.guests import Guest, GuestState, Marks


@dataclass(eq=False)
class Disk:
    """One copy of a disk. `store` is a shared pool, or the host that has it."""

    store: str
    id: str
    tag: str


@dataclass(eq=False)
class Machine:
    """A guest or an instance."""

    place: str
    name: str
    marks: Marks
    cpu: int
    memory_mib: int
    # Its user data: the tag of a Life, "group:NAME:REVISION" or "node:NAME".
    tag: str
    state: GuestState
    disk: Disk | None = None
    # When its host was first told of it.
    ordered_at: float = field(default_factory=time.monotonic)
    # The host from which it was migrated.
    came_from: str | None = None
    # Stands for its running system: new at each boot, and handed on by a migration.
    system: object = field(default_factory=object)
    # Launched by a worker that had been held up, perhaps between its claim and the launch.
    is_late: bool = False

    @property
    def is_executing(self) -> bool:
        return self.state in (GuestState.RUNNING, GuestState.LEAVING)

    def as_guest(self) -> Guest:
        return Guest(self.name, self.state, self.cpu, self.memory_mib, self.marks)

    def __str__(self) -> str:
        return f"{self.marks.vm_id} ({self.tag}, token {self.marks.token}) on {self.place}"


class Reality:
    """Whoever reads or changes it holds `changed`."""

    def __init__(self, ledger: Ledger, chance: random.Random) -> None:
        self.ledger, self.chance = ledger, chance
        self.machines: list[Machine] = []
        self.disks: dict[tuple[str, str], Disk] = {}
        self.changed = threading.Condition()
        self._timers = sched.scheduler(time.monotonic, lambda _: None)

    def at(self, place: str) -> list[Machine]:
        return [machine for machine in self.machines if machine.place == place]

    def named(self, place: str, name: str) -> Machine | None:
        return next((machine for machine in self.at(place) if machine.name == name), None)

    def discard(self, machine: Machine) -> None:
        machine.state = GuestState.GONE
        if machine in self.machines:
            self.machines.remove(machine)

    def later(self, least_s: float, most_s: float, action: Callable[[], None]) -> None:
        self._timers.enter(self.chance.uniform(least_s, most_s), 0, action)

    def take_time(self, most_s: float) -> None:
        """Lets the rest of the world go on meanwhile."""
        self.changed.wait_for(lambda: False, self.chance.uniform(0, most_s))

    def run_what_is_due(self) -> None:
        self._timers.run(blocking=False)

    def note(self, kind: str, subject: object) -> None:
        self.ledger.count("world", kind, str(subject))
