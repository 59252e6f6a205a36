"""A host. It refuses what the libvirt driver refuses and nothing more, so it lets Berth overfill it."""

import time
from collections.abc import Mapping
from dataclasses import replace

from chaos.layout import HOST_RESERVE_MIB, Place
from chaos.world.reality import Disk, Machine, Reality
from chaos.world.referee import Referee
from scheduler.drivers.protocol import DriverError, DriverUnreachableError
from scheduler.models.guests import Guest, GuestState, HostFacts, Order, Ticket

DISK_MIB = 2**20


class Hypervisor:
    def __init__(self, place: Place, reality: Reality, referee: Referee, peers: Mapping[str, "Hypervisor"]) -> None:
        self._place, self._reality, self._referee, self._peers = place, reality, referee, peers
        self.name, self._store = place.name, place.shared_pool or place.name
        self.is_on = True
        self._power_cuts = 0
        self._ordered_at: dict[str, float] = {}

    def power_off(self) -> None:
        self.is_on = False
        self._power_cuts += 1
        for machine in self._reality.at(self.name):
            if machine.state is GuestState.ARRIVING:
                self._reality.discard(machine)
            elif machine.state.active:
                machine.state = GuestState.OFF

    def power_on(self) -> None:
        self.is_on = True

    def facts(self) -> HostFacts:
        place = self._place
        return HostFacts(place.cpu, place.memory_mib + HOST_RESERVE_MIB, DISK_MIB, "x86_64", (), place.shared_pool)

    def guests(self) -> list[Guest]:
        return [machine.as_guest() for machine in self._reality.at(self.name)]

    def prepare(self, order: Order) -> None:
        self._note_order(order)
        self._work(0.2)
        self._provide_disk(order, must_exist=order.disk_exists)

    def boot(self, order: Order) -> None:
        self._work(0.1)
        if not self._is_active(order):
            machine = self._define(order, GuestState.RUNNING, self._provide_disk(order, must_exist=order.disk_exists))
            self._reality.note("boot", machine)
            self._referee.has_taken_room(machine)
            self._referee.has_booted(machine)

    def stop(self, guest: Guest, force: bool) -> None:
        if not (machine := self._find(guest)):
            return
        system = machine.system

        def halt() -> None:
            if machine.state.active and machine.system is system:
                self._referee.is_being_stopped(machine)
                self._reality.note("stop", machine)
                machine.state = GuestState.OFF if force else GuestState.SHUT_DOWN

        if force:
            halt()
        else:
            self._reality.later(0, 0.3, halt)

    def remove(self, guest: Guest) -> None:
        self._work(0.1)
        if machine := self._find(guest):
            self._reality.note("removal", machine)
            if machine.is_executing:
                self._referee.is_being_destroyed(machine)
            self._reality.discard(machine)

    def destroy_disk(self, disk_id: str) -> None:
        self._work(0.05)
        if not (disk := self._reality.disks.get((self._store, disk_id))):
            return
        if any(machine.disk is disk and machine.state.active for machine in self._reality.at(self.name)):
            raise DriverError(f"disk {disk_id} is in use")
        self._reality.ledger.note(f"{self.name} destroys {disk}")
        self._referee.is_losing_disk(disk)
        del self._reality.disks[self._store, disk_id]

    def receive(self, order: Order) -> Ticket:
        self._note_order(order)
        self._work(0.1)
        self._is_active(order)
        self._provide_disk(order, must_exist=bool(self._place.shared_pool))
        return {"host": self.name}

    def migrate(self, guest: Guest, order: Order, ticket: Ticket) -> None:
        """Once begun, it goes on by itself, whatever becomes of the agents."""
        self._work(0.1)
        if not (source := self._find(guest)):
            raise DriverError("the guest is no longer on this host")
        if source.state is GuestState.RUNNING:
            arriving = self._peers[ticket["host"]]._admit(replace(order, user_data=source.tag))
            source.state, arriving.system, arriving.came_from = GuestState.LEAVING, source.system, self.name
            self._reality.ledger.note(f"{source} is leaving for {arriving}")
            self._reality.later(0.3, 1.5, lambda: self._end_migration(source, arriving))
        self._reality.changed.wait_for(lambda: source.state is not GuestState.LEAVING)
        if source.state is not GuestState.MIGRATED:
            raise DriverError("the migration failed")

    def cancel_migration(self, guest: Guest) -> None:
        if (source := self._find(guest)) and source.state is GuestState.LEAVING:
            for machine in list(self._reality.machines):
                if machine.system is source.system and machine.state is GuestState.ARRIVING:
                    self._reality.discard(machine)

    def _admit(self, order: Order) -> Machine:
        disk = self._reality.disks.get((self._store, order.disk_id))
        if not self.is_on or not disk or self._is_active(order):
            raise DriverError("the destination cannot take the guest")
        machine = self._define(order, GuestState.ARRIVING, disk)
        self._referee.has_taken_room(machine)
        return machine

    def _end_migration(self, source: Machine, arriving: Machine) -> None:
        if (source.state, arriving.state) == (GuestState.LEAVING, GuestState.ARRIVING):
            source.state, arriving.state = GuestState.MIGRATED, GuestState.RUNNING
            self._reality.note("migration", arriving)
            self._referee.has_arrived(arriving)
        else:
            self._reality.note("failed migration", source)
            self._reality.discard(arriving)
            if source.state is GuestState.LEAVING:
                source.state = GuestState.RUNNING
        self._reality.changed.notify_all()

    def _work(self, most_s: float) -> None:
        power_cuts = self._power_cuts
        self._reality.take_time(most_s)
        if not self.is_on or self._power_cuts != power_cuts:
            raise DriverUnreachableError("the host lost power")

    def _note_order(self, order: Order) -> None:
        self._ordered_at.setdefault(order.marks.token, time.monotonic())

    def _find(self, guest: Guest) -> Machine | None:
        machine = self._reality.named(self.name, guest.name)
        return machine if machine and machine.marks == guest.marks else None

    def _is_active(self, order: Order) -> bool:
        """Refuses if it is another copy of the VM that is."""
        machine = self._reality.named(self.name, order.uid)
        if machine and machine.state.active and machine.marks != order.marks:
            raise DriverError("an earlier copy of the VM still runs here")
        return bool(machine and machine.state.active)

    def _provide_disk(self, order: Order, *, must_exist: bool) -> Disk:
        key = self._store, order.disk_id
        if key not in self._reality.disks:
            if must_exist:
                raise DriverError(f"disk {order.disk_id} is missing")
            self._reality.disks[key] = Disk(*key, str(order.user_data))
            self._reality.ledger.note(f"{self.name} makes {self._reality.disks[key]}")
        return self._reality.disks[key]

    def _define(self, order: Order, state: GuestState, disk: Disk) -> Machine:
        if earlier := self._reality.named(self.name, order.uid):
            self._reality.discard(earlier)
        machine = Machine(
            self.name, order.uid, order.marks, order.cpu, order.memory_mib, str(order.user_data), state, disk
        )
        machine.ordered_at = self._ordered_at[order.marks.token]
        self._reality.machines.append(machine)
        return machine
