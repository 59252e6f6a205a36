"""What Berth answers with. Attributes and JSON fields have the same names."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import orjson

from scheduler.models.shapes import CPU, DISK, MEMORY, Shape
from scheduler.models.states import HostState, Storage, VmState


class Record:
    __slots__: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}


def timestamp(epoch_ms: int) -> str:
    return datetime.fromtimestamp(epoch_ms / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


@dataclass(slots=True)
class Vm(Record):
    name: str
    tenant: str
    state: VmState
    host: str | None
    reason: str | None
    group: str | None
    cpu: int
    memory_mib: int
    disk_mib: int | None
    resources: dict[str, int]
    priority: int
    # Parsed on use: for a large batch, building every VM's rules would take longer than placing it.
    rules_json: str
    storage: Storage
    image: str | None
    network: str | None
    deadline_s: float | None
    metadata: dict[str, Any] = field(repr=False)
    # New for each placement: tells the current copy of a VM from one left behind on a dead host.
    token: str | None
    # When the VM was created, and when it entered its state, in milliseconds since the epoch.
    created_ms: int
    since_ms: int

    @property
    def id(self) -> str:
        return f"{self.tenant}/{self.name}"

    @property
    def rules(self) -> dict[str, Any]:
        rules: dict[str, Any] = orjson.loads(self.rules_json)
        return rules

    def to_dict(self) -> dict[str, Any]:
        fields = Record.to_dict(self) | {"rules": self.rules}
        del fields["rules_json"]
        return fields

    def amounts(self) -> dict[str, int]:
        disk = {DISK: self.disk_mib} if self.disk_mib else {}
        return {CPU: self.cpu, MEMORY: self.memory_mib, **disk, **self.resources}

    def shape(self) -> Shape:
        return Shape.of(self.amounts(), self.rules)


@dataclass(slots=True)
class LogEntry(Record):
    at_ms: int
    event: str
    detail: str


@dataclass(slots=True)
class Hold(Record):
    """Room that is kept free on a host for a VM that has waited long."""

    lot: str
    vm: str
    host: str
    need: dict[str, int]
    until_ms: int


@dataclass(slots=True)
class Host(Record):
    name: str
    state: HostState
    cordoned: bool
    # Has missed its heartbeats for half the timeout, so it is used only as a last resort.
    late: bool
    fenced: bool
    cpu: int
    memory_mib: int
    disk_mib: int | None
    resources: dict[str, int]
    overcommit: dict[str, float]
    labels: dict[str, str | list[str]]
    # By resource: the size times the overcommit, and the sum of the reservations.
    offered: dict[str, int]
    used: dict[str, int]
    # Was made smaller than its reservations.
    overfull: bool
    vms: int
    last_heartbeat_ms: int | None
    hold: Hold | None = None


@dataclass(slots=True)
class Tenant(Record):
    name: str
    weight: float = 1.0
    quota: dict[str, int] = field(default_factory=dict)
    used: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True)
class Status(Record):
    vms: dict[str, int]
    hosts: dict[str, int]
    # Pending VMs by the code of their reason.
    waiting: dict[str, int]
    holds: list[Hold]
    mass_failure_guard: bool
    policy: str | None
    # Seconds since each thing last happened; None if it never has.
    last_sweep_age_s: float | None
    process_ages_s: dict[str, float]
    messages_set_aside: int


@dataclass(slots=True)
class Change(Record):
    """One line of what `apply` does."""

    kind: str
    name: str
    action: str
    detail: str = ""


@dataclass(slots=True)
class CheckReport(Record):
    hosts: int = 0
    vms: int = 0
    violations: list[str] = field(default_factory=list)
    # Allowed, but worth a look: a host made smaller than its VMs, say.
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.violations
