"""Lists guests with one call to libvirt, and reads a guest's definition only when that may have changed."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree.ElementTree import fromstring

import libvirt

from scheduler.drivers.libvirt import domain_xml
from scheduler.drivers.libvirt.connection import WatchedConnection, ignoring
from scheduler.drivers.libvirt.departures import Departures
from scheduler.drivers.libvirt.endings import Endings
from scheduler.drivers.libvirt.marks import read_marks
from scheduler.models.guests import Guest, GuestState

# Addresses change with no event.
_REREAD_AFTER_S = 5

_ENDINGS = {
    libvirt.VIR_DOMAIN_SHUTOFF_SHUTDOWN: GuestState.SHUT_DOWN,
    libvirt.VIR_DOMAIN_SHUTOFF_CRASHED: GuestState.CRASHED,
    libvirt.VIR_DOMAIN_SHUTOFF_DAEMON: GuestState.CRASHED,
    libvirt.VIR_DOMAIN_SHUTOFF_MIGRATED: GuestState.MIGRATED,
}
_FORGOTTEN = (libvirt.VIR_DOMAIN_SHUTOFF, libvirt.VIR_DOMAIN_SHUTOFF_UNKNOWN)
_STARTING = (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_STARTING_UP)
# Both ends of a migration are in this state: the destination throughout, the source at the very end.
_HANDING_OVER = (libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_MIGRATION)


@dataclass(frozen=True, slots=True)
class _Sighting:
    guest: Guest
    # libvirt's state and its reason.
    status: tuple[int, int]
    # Differs each time the domain starts.
    run_id: int
    read_at: float
    has_run: bool


class Census:
    def __init__(self, uri: str, state_dir: Path) -> None:
        self.watchers: list[Callable[[], None]] = []
        self.connection = WatchedConnection(uri, self._notify)
        self._departures = Departures(uri)
        self._endings = Endings(state_dir / "endings.json")
        self._lock = threading.Lock()
        self._sightings: dict[str, _Sighting] = {}
        self._changed_at = 0.0
        self._underway: dict[str, GuestState] = {}

    def _notify(self) -> None:
        self.note_change()
        for watcher in self.watchers:
            watcher()

    def note_change(self) -> None:
        self._changed_at = time.monotonic()

    @contextmanager
    def booting(self, uuid: str) -> Iterator[None]:
        with self._lock:
            self._endings.replace({key: state for key, state in self._endings.known.items() if uuid not in key})
        with self._showing(uuid, GuestState.STARTING):
            yield

    @contextmanager
    def sending(self, uuid: str) -> Iterator[None]:
        with self._showing(uuid, GuestState.LEAVING):
            yield

    @contextmanager
    def _showing(self, uuid: str, state: GuestState) -> Iterator[None]:
        self._underway[uuid] = state
        try:
            yield
        finally:
            # Not in the midst of a listing, which may have seen the domain while this was under way.
            with self._lock:
                self._underway.pop(uuid, None)
                self.note_change()

    def guests(self) -> list[Guest]:
        with self._lock:
            earlier, self._sightings = self._sightings, self._look()
            running = {uuid for uuid, seen in self._sightings.items() if seen.guest.state.active}
            reread = {uuid for uuid in running if self._sightings[uuid] is not earlier.get(uuid)}
            sending = {uuid for uuid in running if self._underway.get(uuid) is GuestState.LEAVING}
            percents = dict.fromkeys(sending, 0) | self._departures.percents(running, reread | sending)
            guests = [self._judge(uuid, seen, percents.get(uuid)) for uuid, seen in self._sightings.items()]
            return self._with_endings(guests)

    def _look(self) -> dict[str, _Sighting]:
        sightings = {}
        with self.connection.use() as connection:
            now = time.monotonic()
            fresh_since = max(self._changed_at, now - _REREAD_AFTER_S)
            # Unlike other statistics, the state needs no word with QEMU.
            for domain, stats in connection.getAllDomainStats(libvirt.VIR_DOMAIN_STATS_STATE):
                uuid, status = domain.UUIDString(), (stats["state.state"], stats["state.reason"])
                last = self._sightings.get(uuid)
                if last and last.run_id != domain.ID():
                    last = None
                if last and last.status == status and last.read_at > fresh_since:
                    sightings[uuid] = last
                    continue
                with ignoring(libvirt.VIR_ERR_NO_DOMAIN):
                    sightings[uuid] = _sight(domain, status, now, last)
        return sightings

    def _judge(self, uuid: str, seen: _Sighting, percent: int | None) -> Guest:
        if seen.status == _STARTING:
            # Until QEMU is up, libvirt does not tell a boot from an arrival. Neither may count as running.
            booting = self._underway.get(uuid) is GuestState.STARTING
            return replace(seen.guest, state=GuestState.STARTING if booting else GuestState.ARRIVING)
        if percent is not None or (seen.status == _HANDING_OVER and seen.has_run):
            return replace(seen.guest, state=GuestState.LEAVING, progress=99 if percent is None else percent)
        if seen.status == _HANDING_OVER:
            return replace(seen.guest, state=GuestState.ARRIVING)
        return seen.guest

    def _with_endings(self, guests: list[Guest]) -> list[Guest]:
        known, endings, listed = self._endings.known, {}, []
        for (uuid, seen), guest in zip(self._sightings.items(), guests, strict=True):
            key = f"{uuid} {guest.marks.token if guest.marks else ''}"
            state = known.get(key, guest.state) if seen.status == _FORGOTTEN else guest.state
            if state in _ENDINGS.values():
                endings[key] = state
            listed.append(guest if state is guest.state else replace(guest, state=state))
        self._endings.replace(endings)
        return listed


def _sight(domain: libvirt.virDomain, status: tuple[int, int], now: float, last: _Sighting | None) -> _Sighting:
    # The marks must belong to the state: between two calls, another copy of the VM may begin to arrive.
    while True:
        described = fromstring(domain.XMLDesc())
        before, status = status, tuple(domain.state())
        if status == before:
            break
    if status[0] == libvirt.VIR_DOMAIN_SHUTOFF:
        state = _ENDINGS.get(status[1], GuestState.OFF)
    else:
        state = GuestState.CRASHED if status[0] == libvirt.VIR_DOMAIN_CRASHED else GuestState.RUNNING
    has_link = described.find("devices/interface/target") is not None
    guest = Guest(
        name=domain.name(),
        state=state,
        cpu=domain_xml.cpu_count(described),
        memory_mib=domain_xml.memory_mib(described),
        marks=read_marks(described),
        addresses=_addresses(domain) if state.active and has_link else (),
        vnc_port=domain_xml.vnc_port(described) if state.active else None,
    )
    has_run = status[0] == libvirt.VIR_DOMAIN_RUNNING or (last is not None and last.has_run)
    return _Sighting(guest, status, domain.ID(), now, has_run)


def _addresses(domain: libvirt.virDomain) -> tuple[str, ...]:
    """From the host's own tables. An agent in the guest could take any time to answer."""
    for source in (libvirt.VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_LEASE, libvirt.VIR_DOMAIN_INTERFACE_ADDRESSES_SRC_ARP):
        with suppress(libvirt.libvirtError):
            interfaces = domain.interfaceAddresses(source).values()
            if found := {address["addr"] for interface in interfaces for address in interface["addrs"] or ()}:
                return tuple(sorted(found))
    return ()
