"""`berth up --demo`: a small fleet, VMs scheduled through Celery, and the death of a host."""

import random
import threading
import time
from collections import Counter
from typing import Any

from celery import Celery
from rich.console import Console

from scheduler.cli.output import capacity_table, table
from scheduler.client import Client
from scheduler.models.errors import BerthError, StartupError
from scheduler.models.records import Vm
from scheduler.settings import Settings

PREFIX = "demo-"
TENANT = "demo"
RACKS, HOSTS_PER_RACK, WEB_VMS = 3, 4, 90
SIZES = [(1, "2GiB"), (2, "4GiB"), (2, "8GiB"), (4, "16GiB"), (8, "32GiB")]
# The demo's own defaults, so that the recovery comes while someone is watching.
SETTINGS = {"BERTH_HOST_TIMEOUT": "6", "BERTH_SWEEP_INTERVAL": "1"}


def _hosts() -> list[dict[str, Any]]:
    return [
        {
            "name": f"{PREFIX}r{rack}-{slot}",
            "cpu": 32,
            "memory": "128GiB",
            "labels": {"rack": f"r{rack}", "fleet": "demo"},
        }
        for rack in range(1, RACKS + 1)
        for slot in range(1, HOSTS_PER_RACK + 1)
    ]


def _vms() -> list[dict[str, Any]]:
    sizes = random.Random(1).choices(SIZES, weights=[5, 5, 4, 3, 1], k=WEB_VMS)
    apart = {"set": "db", "by": "rack"}
    vms: list[dict[str, Any]] = [
        {"name": f"db-{n}", "cpu": 4, "memory": "32GiB", "apart": apart} for n in range(1, RACKS + 1)
    ]
    vms += [{"name": f"web-{n}", "cpu": cpu, "memory": memory} for n, (cpu, memory) in enumerate(sizes, start=1)]
    vms.append({"name": "too-big", "cpu": 8, "memory": "512GiB"})
    return [{**vm, "tenant": TENANT, "require": {"fleet": "demo"}} for vm in vms]


def refuse_real_fleet(url: str) -> None:
    """The demo's hosts do not exist, so real VMs must never be placed on them."""
    with Client(url) as berth:
        if any(not host.name.startswith(PREFIX) for host in berth.hosts()) or any(
            vm.tenant != TENANT for vm in berth.vms()
        ):
            raise StartupError(
                "the demo does not run on a store that holds a real fleet; set BERTH_DATA_DIR to a new folder"
            )


def clear(url: str) -> None:
    with Client(url) as berth:
        for vm in list(berth.vms(tenant=TENANT)):
            berth.delete(vm.name, TENANT)
        for host in list(berth.hosts()):
            if host.labels.get("fleet") == "demo" and not host.vms:
                berth.remove_host(host.name)


class Demo:
    def __init__(self, url: str, settings: Settings, stopping: threading.Event) -> None:
        self._url, self._settings, self._stopping = url, settings, stopping
        self._berth = Client(url)
        self._console = Console(markup=False, highlight=False, soft_wrap=True)
        self._beating = [host["name"] for host in _hosts()]

    def run(self) -> None:
        try:
            self._berth.add_hosts(_hosts())
            threading.Thread(target=self._send_heartbeats, daemon=True).start()
            self._say(f"1. Added {len(self._beating)} hosts in {RACKS} racks. Each sends heartbeats.")
            self._kill_a_host(self._schedule())
        except BerthError as error:
            if not self._stopping.is_set():
                self._console.print(f"The demo stopped: {error}")

    def _say(self, text: str) -> None:
        self._console.print(f"\n{text}", style="bold")

    def _send_heartbeats(self) -> None:
        while not self._stopping.is_set():
            try:
                self._berth.heartbeat(*self._beating)
            except BerthError as error:
                self._console.print(f"heartbeat failed: {error}")
            self._stopping.wait(min(1, self._settings.host_timeout / 6))

    def _schedule(self) -> str:
        """Returns the host with the most VMs."""
        started = time.monotonic()
        with Celery(broker=self._url, backend=self._url, set_as_current=False) as producer:
            sent = [producer.send_task("berth.schedule_vm", kwargs=vm, queue="berth") for vm in _vms()]
            vms = [result.get(timeout=60) for result in sent]
        hosts = Counter(vm["host"] for vm in vms if vm["host"])
        took = time.monotonic() - started
        self._say(f"2. Sent {len(vms)} Celery tasks: {hosts.total()} VMs placed on {len(hosts)} hosts in {took:.1f} s.")
        for vm in vms:
            if vm["reason"]:
                self._console.print(f"{vm['name']} waits. {vm['reason']}")
        self._console.print(capacity_table(self._berth.capacity()))
        return str(hosts.most_common(1)[0][0])

    def _kill_a_host(self, host: str) -> None:
        victims = list(self._berth.vms(host=host))
        self._beating = [name for name in self._beating if name != host]
        timeout_s = self._settings.host_timeout
        self._say(f"3. Killed {host}, which holds {len(victims)} VMs. It is dead after {timeout_s:g} s of silence...")
        while not self._stopping.wait(0.2):
            moved = [self._berth.get(vm.name, TENANT) for vm in victims]
            if all(vm.host != host and not (vm.reason or "").startswith("queued") for vm in moved):
                self._show_recovery(host, moved)
                return

    def _show_recovery(self, host: str, vms: list[Vm]) -> None:
        self._say(f"4. {host} is dead, and {sum(bool(vm.host) for vm in vms)} of its {len(vms)} VMs are recovered:")
        self._console.print(table(["VM", "From", "To"], [[vm.name, host, vm.host or vm.reason] for vm in vms]))
        self._say(f"5. berth check: {'the invariants hold' if self._berth.check().ok else 'FAILED'}.")
        self._console.print(
            "Try these in another terminal; Ctrl-C ends the demo and removes its fleet.\n"
            "  berth host list\n  berth vm explain too-big --tenant demo\n  berth whatif --each rack"
        )
