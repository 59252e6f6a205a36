"""Carries out the reconciler's steps: claims what needs claiming, calls the driver, and reports the outcome."""

import logging

import orjson

from scheduler.control.steps import Step
from scheduler.drivers.protocol import Driver, DriverError, DriverUnreachableError
from scheduler.models.guests import Guest, GuestState, Order
from scheduler.models.orders import Assignment, Event, Leftover, Migration, Report
from scheduler.store import Store
from scheduler.store.guests import Runner

log = logging.getLogger(__name__)

ERROR_CHARACTERS = 600


def _words(error: DriverError) -> str:
    return " ".join(error.message.split())[:ERROR_CHARACTERS]


class Actions:
    """Each raises if it should be tried again. A driver that does not answer is never taken for a refusal."""

    def __init__(self, store: Store, driver: Driver, runner: Runner) -> None:
        self._guests, self._driver, self._runner = store.guests, driver, runner
        # The tokens of guests that have been booted and not yet seen.
        self.booted: set[str] = set()

    def take(self, step: Step, vm: Assignment, guest: Guest | None) -> None:
        match step, guest, vm.migration:
            case Step.BOOT, _, _:
                self._boot(vm)
            case Step.DELETE, _, _:
                self._remove(guest, None if vm.order.adopted else vm.order.disk_id)
                self._report(Report.on(vm.order, Event.GONE))
            case Step.RECEIVE, _, Migration() as migration:
                self._receive(migration)
            case Step.SEND, Guest() as found, Migration() as migration:
                self._send(vm.order, found, migration)
            case Step.CANCEL_SEND, Guest() as found, _:
                self._driver.cancel_migration(found)
            case Step.REBOOT, Guest() as found, _:
                if self._guests.claim_reboot(self._runner, vm.order):
                    self._driver.reboot(found, force=bool(vm.reboot))
            case Step.ASK_TO_STOP | Step.FORCE_OFF, Guest() as found, _:
                self._driver.stop(found, force=step is Step.FORCE_OFF)

    def clean_up(self, leftover: Leftover, guest: Guest | None) -> None:
        if guest and guest.state.active:
            log.warning("stopping_old_copy vm=%s guest=%s", leftover.vm_id, guest.name)
        self._remove(guest, leftover.disk_id)
        self._guests.report_cleaned(self._runner, leftover)

    def adopt(self, vm: Assignment, guest: Guest | None) -> None:
        if guest:
            self._driver.adopt(guest, vm.order.marks)
        self._report(Report.on(vm.order, Event.ADOPTED))

    def _report(self, report: Report) -> None:
        self._guests.report(self._runner, [report])

    def _remove(self, guest: Guest | None, disk_id: str | None) -> None:
        if guest:
            self._driver.remove(guest)
        if disk_id:
            self._driver.destroy_disk(disk_id)

    def _guest_of(self, order: Order) -> Guest | None:
        return next((guest for guest in self._driver.guests() if guest.marks == order.marks), None)

    def _boot(self, vm: Assignment) -> None:
        order, failure = vm.order, Report.on(vm.order, Event.START_FAILED)
        try:
            if vm.unknown_image:
                failure.hopeless = True
                raise DriverError(f"there is no image {vm.unknown_image!r}; add it with `berth apply`")
            self._driver.prepare(order)
            fresh_disk = self._guests.claim_boot(self._runner, vm)
            if fresh_disk is None:
                return
            failure.fresh_disk = fresh_disk
            self._driver.boot(order)
            self.booted.add(order.marks.token)
            log.debug("booted vm=%s", order.marks.vm_id)
        except DriverUnreachableError:
            raise
        except DriverError as error:
            # The VM may go to another host next, so it must be certain that it does not run here.
            if (guest := self._guest_of(order)) and guest.state.active:
                raise
            failure.detail = _words(error)
            log.warning("start_failed vm=%s: %s", order.marks.vm_id, failure.detail)
            self._report(failure)

    def _receive(self, migration: Migration) -> None:
        try:
            ticket = self._driver.receive(migration.order)
            self._report(Report.on(migration.order, Event.TICKET, orjson.dumps(ticket).decode()))
        except DriverError as error:
            self._report(Report.on(migration.order, Event.ABORTED, _words(error)))

    def _send(self, order: Order, guest: Guest, migration: Migration) -> None:
        if migration.ticket is None or not self._guests.claim_send(self._runner, order, migration):
            return
        try:
            self._driver.migrate(guest, migration.order, migration.ticket)
            self._report(Report.on(migration.order, Event.ARRIVED))
        except DriverError as error:
            # Any other state is for the next round to judge.
            if not (found := self._guest_of(order)) or found.state is not GuestState.RUNNING:
                raise
            self._report(Report.on(migration.order, Event.ABORTED, _words(error)))
