"""A cloud. Its listings lag, it loses launches and their answers, and it launches again under the same token."""

import itertools
from collections.abc import Sequence
from functools import partial

from chaos.layout import LISTING_LAG_S, Place
from chaos.world.reality import Machine, Reality
from chaos.world.referee import Referee
from scheduler.drivers.protocol import DriverError, DriverUnreachableError
from scheduler.models.driver_spec import simulated_flavor
from scheduler.models.guests import Guest, GuestState, Order

LOST_LAUNCHES, LOST_ANSWERS = 0.03, 0.12


class Cloud:
    def __init__(self, place: Place, reality: Reality, referee: Referee) -> None:
        self._name, self._reality, self._referee = place.name, reality, referee
        self._numbers = itertools.count(1)
        self._unlisted: set[str] = set()

    def guests(self) -> list[Guest]:
        """It is a little stale by the time that it arrives."""
        listing = [m.as_guest() for m in self._reality.at(self._name) if m.name not in self._unlisted]
        self._reality.take_time(0.1)
        return listing

    def look_up(self, names: Sequence[str]) -> list[Guest]:
        return [guest for guest in self.guests() if guest.name in names]

    def boot(self, order: Order, caller: str) -> str:
        reality = self._reality
        is_late = reality.ledger.was_just_held_up(caller)
        reality.take_time(0.1)
        if order.instance:
            return self._start(order.instance)
        luck = reality.chance.random()
        if luck < LOST_LAUNCHES:
            reality.note("lost launch", order.marks.vm_id)
            raise DriverUnreachableError("the cloud did not answer")
        machine = self._launch(order, is_late=is_late)
        if luck < LOST_LAUNCHES + LOST_ANSWERS:
            reality.note("lost answer to a launch", machine)
            raise DriverUnreachableError("the cloud did not answer")
        return machine.name

    def stop(self, guest: Guest, caller: str) -> None:
        if (machine := self._reality.named(self._name, guest.name)) and machine.state.active:
            self._reality.note("stop", machine)
            self._referee.is_being_stopped(machine, is_late=self._reality.ledger.was_just_held_up(caller))
            machine.state = GuestState.SHUT_DOWN

    def remove(self, guest: Guest) -> None:
        self._reality.take_time(0.1)
        if (machine := self._reality.named(self._name, guest.name)) and machine.state is not GuestState.REMOVING:
            self._reality.note("removal", f"{machine} as {machine.name}")
            self._referee.is_being_destroyed(machine)
            machine.state = GuestState.REMOVING
            self._reality.later(0.1, 0.5, partial(self._reality.discard, machine))

    def _launch(self, order: Order, *, is_late: bool) -> Machine:
        reality, flavor, name = self._reality, simulated_flavor(str(order.flavor)), f"i-{next(self._numbers)}"
        is_double = any(other.marks == order.marks for other in reality.at(self._name))
        machine = Machine(
            self._name, name, order.marks, flavor.cpu, flavor.memory_mib, str(order.user_data), GuestState.OFF
        )
        machine.is_late = is_late
        reality.machines.append(machine)
        reality.note("second launch under one token" if is_double else "launch", f"{machine} as {name}")
        self._unlisted.add(name)
        reality.later(0, LISTING_LAG_S, partial(self._unlisted.discard, name))
        self._referee.has_taken_room(machine)
        self._start(name)
        return machine

    def _start(self, name: str) -> str:
        machine = self._reality.named(self._name, name)
        if not machine or machine.state is GuestState.REMOVING:
            raise DriverError(f"there is no instance {name}")

        def come_up() -> None:
            if machine.state is GuestState.STARTING:
                machine.state = GuestState.RUNNING

        if not machine.state.active:
            self._reality.ledger.note(f"{machine} starts")
            machine.state, machine.system = GuestState.STARTING, object()
            self._reality.later(0.1, 0.5, come_up)
        return name
