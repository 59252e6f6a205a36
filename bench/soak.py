"""Creates and deletes a million VMs, and fails unless memory levels off: python -m bench.soak --help

Some things outlive a run by design, so the run stands in for time. Celery results are kept for an hour, and the
retired tokens of a removed host for a week: before each reading, those that Redis would expire by then are removed,
and any others show as growth. Request ids are kept for a day, up to a fixed number: the run begins with that many.
"""

import argparse
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import redis
from celery import Celery

from bench.harness import Spec, Stack, fleet, stack, wait_until
from scheduler.models.errors import ConflictError
from scheduler.store import keys
from scheduler.store.connection import chunks
from scheduler.store.upkeep import MOST_REQUESTS

HOSTS, READINGS = 200, 20
# In each round. There are enough tasks to fill each worker's caches in the first half of the run.
TENANTS, TENANT_VMS, WAITING_VMS, SINGLE_VMS, TASK_VMS, PASSING_HOSTS = 50, 37, 25, 10, 115, 4
ROUND_VMS = TENANTS * TENANT_VMS + WAITING_VMS + SINGLE_VMS + TASK_VMS
RESULT_S, RETIRED_S = 3600, 7 * 86_400
# How far a figure may rise from the third quarter of the run to the last. One MiB is 4 bytes for each VM.
ALLOWED_RISE = {"keys": 50, "redis": 1.0}
ALLOWED_PROCESS_RISE_MIB = 2.0
GROUP, SITE = "elastic", "cloud"


class Churn:
    """Each round makes VMs under names, tenants, sets and shapes never seen before, and deletes them all."""

    def __init__(self, running: Stack, producer: Celery) -> None:
        self._berth, self._producer = running.berth, producer
        self._serials = count()
        self._leaving: set[str] = set()
        self.states: Counter[str] = Counter()
        driver = {"type": "simulated", "flavors": ["2x4"]}
        group = {"name": GROUP, "count": 0, "sites": ["own", SITE], "vm": {"cpu": 2, "memory": "4GiB"}}
        self._berth.apply(
            {"hosts": [{"name": SITE, "cpu": 200, "memory": "1TiB", "driver": driver}], "groups": [group]}
        )

    def round(self, number: int) -> None:
        passing = self._add_hosts(number)
        self._berth.scale_group(GROUP, 10 + number % 5 * 10)
        batch = [spec for _ in range(TENANTS) for spec in self._tenant_vms()] + self._waiting_vms()
        names: dict[str, list[str]] = {}
        for vm in self._berth.schedule_many(batch):
            names.setdefault(vm.tenant, []).append(vm.name)
            self.states[str(vm.state)] += 1
        self._single_calls(f"passing-{number}")
        self._tasks()
        for tenant, own in names.items():
            self._berth.delete_many(own, tenant=tenant)
        self._remove_hosts(passing)

    def rest(self) -> None:
        """Leaves the same fleet for every reading."""
        self._berth.scale_group(GROUP, 10)
        self._berth.wait_for_group(GROUP)
        wait_until(lambda: not self._remove_hosts([]))

    def _new_vm(self) -> Spec:
        serial = next(self._serials)
        return {"name": f"v{serial}", "tenant": f"t{serial}", "cpu": 1 + serial % 4, "memory_mib": 512 + serial // 4}

    def _tenant_vms(self) -> list[Spec]:
        first = self._new_vm()
        name = first["name"]
        rules: list[Spec] = [
            {"apart": {"set": name}},
            {"together": {"set": name, "by": "rack"}},
            {"prefer": {f"label-{name}": name}},
        ]
        ruled = [first | rule for rule in rules for _ in range(2)]
        specs = ruled + [first | {"metadata": {"order": name}}] * (TENANT_VMS - len(ruled))
        return [spec | {"name": f"{name}-{index}"} for index, spec in enumerate(specs)]

    def _waiting_vms(self) -> list[Spec]:
        first = self._new_vm()
        obstacles: list[Spec] = [{"cpu": 1000}, {"require": {"rack": first["name"]}, "deadline": "1h"}]
        return [first | obstacles[n % 2] | {"name": f"{first['name']}-{n}"} for n in range(WAITING_VMS)]

    def _single_calls(self, rack: str) -> None:
        for _ in range(SINGLE_VMS):
            vm = self._berth.schedule(self._new_vm() | {"prefer": {"rack": rack}})
            self.states[str(vm.state)] += 1
            self._berth.delete(vm.name, vm.tenant)

    def _tasks(self) -> None:
        specs = [self._new_vm() for _ in range(TASK_VMS)]
        self.states.update(vm["state"] for vm in self._send("schedule_vm", specs))
        self._send("delete_vm", [{"name": spec["name"], "tenant": spec["tenant"]} for spec in specs])

    def _send(self, task: str, requests: Sequence[Spec]) -> list[Any]:
        sent = [self._producer.send_task(f"berth.{task}", kwargs=fields, queue="berth") for fields in requests]
        return [result.get(120) for result in sent]

    def _add_hosts(self, number: int) -> list[str]:
        labels = {"rack": f"passing-{number}", f"batch-{number}": "yes"}
        hosts: list[Spec] = [
            host | {"name": f"passing-{number}-{index}", "labels": labels}
            for index, host in enumerate(fleet(PASSING_HOSTS))
        ]
        hosts[0]["driver"] = {"type": "simulated"}
        self._berth.add_hosts(hosts)
        self._berth.heartbeat(hosts[1]["name"])
        return [host["name"] for host in hosts]

    def _remove_hosts(self, names: Sequence[str]) -> set[str]:
        """Returns those that still hold VMs, such as the group's; they are tried again."""
        for name in names:
            self._berth.drain(name)
        self._leaving.update(names)
        for name in sorted(self._leaving):
            with suppress(ConflictError):
                self._berth.remove_host(name)
                self._leaving.remove(name)
        return self._leaving


def fill_request_ids(server: Any) -> None:
    an_hour_ago_ms = 1000 * (server.time()[0] - 3600)
    for numbers in chunks(range(MOST_REQUESTS), 10_000):
        server.zadd(keys.REQUESTS, {f"{number:020x}": an_hour_ago_ms for number in numbers})


def let_time_pass(server: Any, pattern: str, seconds: int) -> list[int]:
    """Removes the matching keys that would have expired. Returns the bytes that each took."""
    expiring = [key for key in server.scan_iter(pattern, count=5000) if 0 <= server.ttl(key) <= seconds]
    removing = server.pipeline(transaction=False)
    for key in expiring:
        removing.memory_usage(key).delete(key)
    return list(removing.execute()[::2])


def read_figures(running: Stack, server: Any) -> dict[str, float]:
    """Memory is in MiB: for Redis its data, and for a process what is resident."""
    figures = {
        "keys": server.dbsize(),
        "redis": running.redis_bytes() / 2**20,
        "up": running.process.memory_info().rss / 2**20,
    }
    for child in running.process.children():
        if service := re.search(r"([\w-]+)@", " ".join(child.cmdline())):
            figures[service[1]] = child.memory_info().rss / 2**20
    return figures


def still_growing(readings: Sequence[dict[str, float]]) -> list[str]:
    """The first half of the run is for caches and logs to fill."""
    quarter, growing = len(readings) // 4, []
    for name in readings[0]:
        third, last = (
            statistics.median(reading[name] for reading in part)
            for part in (readings[-2 * quarter : -quarter], readings[-quarter:])
        )
        if last - third > ALLOWED_RISE.get(name, ALLOWED_PROCESS_RISE_MIB):
            growing.append(f"{name} rose from {third:,.1f} to {last:,.1f}")
    return growing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vms", type=int, default=1_000_000, help="with far fewer, the caches are still filling")
    rounds_between = max(1, parser.parse_args().vms // (READINGS * ROUND_VMS))
    readings: list[dict[str, float]] = []
    result_bytes: list[int] = []
    with (
        stack(fleet(HOSTS), BERTH_HOST_TIMEOUT="1h") as running,
        Celery(broker=running.url, backend=running.url, set_as_current=False) as producer,
        redis.Redis.from_url(running.url) as server,
    ):
        fill_request_ids(server)
        churn, began, processes = Churn(running, producer), time.monotonic(), running.process.children()
        for number in range(1, READINGS * rounds_between + 1):
            churn.round(number)
            if number % rounds_between:
                continue
            churn.rest()
            result_bytes += let_time_pass(server, "celery-task-meta-*", RESULT_S)
            let_time_pass(server, f"{keys.RETIRED}passing-*", RETIRED_S)
            readings.append(figures := read_figures(running, server))
            if len(readings) == 1:
                print("| VMs | s |", " | ".join(figures), "|\n" + "| --- " * (len(figures) + 2) + "|")
            cells = (f"{figures[name]:,.1f}".removesuffix(".0") for name in readings[0])
            print(f"| {number * ROUND_VMS:,} | {time.monotonic() - began:.0f} |", " | ".join(cells), "|", flush=True)
        families = Counter(keys.family(key.decode()) for key in server.scan_iter(count=5000))
        restarted = not all(process.is_running() for process in processes)
    print(f"\nVMs when first answered: {dict(churn.states)}")
    print(f"Commonest keys at the end: {dict(families.most_common(6))}")
    print(f"Celery results that expired: {len(result_bytes):,}, taking {sum(result_bytes) / 2**20:.1f} MiB in all")
    if problems := still_growing(readings) + ["a process was restarted, which hides its growth"] * restarted:
        sys.exit(f"Memory has not levelled off: {'; '.join(problems)}")
    print("Memory has levelled off.")


if __name__ == "__main__":
    main()
