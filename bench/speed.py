"""Placements a second through each interface, beside the peers: python -m bench.speed --help"""

import argparse
import csv
import json
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import redis
from celery import Celery

from bench.harness import Spec, Stack, fleet, in_processes, medians, print_table, stack, timed, wait_until, workload
from scheduler import Client
from scheduler.settings import Settings

CALLERS = 4
EMPTY = "bench.empty"

Sender = Callable[[Sequence[Spec]], None]


def bulk(hosts: list[Spec], vms: list[Spec]) -> dict[str, float]:
    with stack(hosts) as running:
        before = running.redis_bytes()
        many_s = timed(lambda: running.berth.schedule_many(vms))
        running.wait_until_placed(len(vms))
        bytes_each = (running.redis_bytes() - before) / len(vms)
    with stack(hosts) as running:
        with (running.folder / "vms.csv").open("w", newline="") as file:
            csv.writer(file).writerows([list(vms[0]), *(vm.values() for vm in vms)])
        import_s = timed(lambda: running.command("vm", "import", running.folder / "vms.csv"))
        running.wait_until_placed(len(vms))
    with stack(hosts) as running, _producer(running) as producer:
        sent = (
            producer.send_task("berth.schedule_vms", kwargs={"vms": vms[n : n + 1000]}, queue="berth")
            for n in range(0, len(vms), 1000)
        )
        tasks_s = timed(lambda: [result.get(timeout=120) for result in list(sent)])
    return {
        "many": len(vms) / many_s,
        "import": len(vms) / import_s,
        "batch_tasks": len(vms) / tasks_s,
        "bytes": bytes_each,
    }


def _producer(running: Stack) -> Any:
    return Celery(broker=running.url, backend=running.url, set_as_current=False)


def _rate(running: Stack, vms: list[Spec], prepare: Callable[[], Sender], callers: int = CALLERS) -> float:
    """From the first request to the last placement."""
    running.wait_until_idle()
    goal = running.placed() + len(vms)
    began = in_processes(callers, vms, prepare)
    running.wait_until_placed(goal)
    return len(vms) / (time.perf_counter() - began)


def _client_sender(running: Stack, *, wait: bool) -> Sender:
    berth = Client(running.url)

    def send(vms: Sequence[Spec]) -> None:
        for vm in vms:
            berth.schedule(vm, wait=wait)

    return send


def _task_sender(running: Stack, task: str, queue: str, *, results: bool) -> Sender:
    producer = _producer(running)

    def send(vms: Sequence[Spec]) -> None:
        sent = [producer.send_task(task, kwargs=vm, queue=queue, ignore_result=not results) for vm in vms]
        for result in sent if results else ():
            result.get(timeout=120)

    return send


@contextmanager
def _empty_workers(running: Stack) -> Iterator[None]:
    names = [f"empty-{number}@bench" for number in range(Settings().workers)]
    with ExitStack() as workers:
        for name in names:
            command = [sys.executable, "-m", "bench.empty_worker", name]
            worker = workers.enter_context(
                subprocess.Popen(command, env=running.environment, stdout=subprocess.DEVNULL)
            )
            workers.callback(worker.terminate)
        with _producer(running) as producer:
            for name in names:
                producer.send_task(EMPTY, queue=f"berth.probe.{name}").get(timeout=60)
        yield


def _empty_rate(running: Stack, vms: list[Spec], *, results: bool) -> float:
    running.wait_until_idle()
    began = in_processes(CALLERS, vms, lambda: _task_sender(running, EMPTY, EMPTY, results=results))
    with redis.Redis.from_url(running.url) as server:
        wait_until(lambda: not server.exists(EMPTY, "berth.unacked"))
    return len(vms) / (time.perf_counter() - began)


def one_by_one(hosts: list[Spec], count: int) -> dict[str, float]:
    figures: dict[str, float] = {}
    with stack(hosts) as running:
        took_ms = []
        for vm in workload(205, "single", seed=2):
            took_ms.append(1000 * timed(partial(running.berth.schedule, vm)))
            time.sleep(0.01)
        figures["p50"], figures["p99"] = statistics.median(took_ms[5:]), sorted(took_ms[5:])[-3]
        figures["client"] = _rate(running, workload(3 * count, "a"), lambda: _client_sender(running, wait=False))
        figures["client_waiting"] = _rate(running, workload(count, "b"), lambda: _client_sender(running, wait=True))
        with _empty_workers(running):
            for name, results in (("task", False), ("task_results", True)):
                vms = workload(count, name)
                figures[f"empty_{name}"] = _empty_rate(running, vms, results=results)
                figures[name] = _rate(
                    running,
                    vms,
                    partial(_task_sender, running, "berth.schedule_vm", "berth", results=results),
                )
    return figures


def _run_peer(command: str | None) -> dict[str, Any] | None:
    if not command:
        return None
    output = subprocess.run(shlex.split(command), check=True, stdout=subprocess.PIPE, text=True).stdout
    return dict(json.loads(output.splitlines()[-1]))


def _peer_figures(kubernetes: str | None, nomad: str | None) -> dict[str, float]:
    figures: dict[str, float] = {}
    if result := _run_peer(kubernetes):
        figures |= {
            "kubernetes": result["burst"]["per_s"],
            "kubernetes_p50": result["single"]["p50_ms"],
            "kubernetes_p99": result["single"]["p99_ms"],
        }
    if result := _run_peer(nomad):
        figures["nomad"] = result["burst"]["per_s"]
    return figures


def report(figures: dict[str, float]) -> None:
    def row(label: str, name: str, unit: str, *yardsticks: tuple[str, str]) -> list[str]:
        digits = 2 if unit == "ms" else 0
        ratios = [
            f"{figures[name] / figures[other]:.2f}× {title} ({figures[other]:,.{digits}f})"
            for other, title in yardsticks
            if other in figures
        ]
        return [label, f"{figures[name]:,.{digits}f} {unit}", "; ".join(ratios)]

    nomad, kubernetes = ("nomad", "Nomad"), ("kubernetes", "Kubernetes")
    rows = [
        row("`schedule_many`", "many", "VMs/s", nomad),
        row("`berth vm import`", "import", "VMs/s", nomad, ("many", "`schedule_many`")),
        row("`berth.schedule_vms`, 1,000 a task", "batch_tasks", "VMs/s", nomad),
        row("One Client call a VM, `wait=False`", "client", "VMs/s", kubernetes),
        row("One Client call a VM, waiting", "client_waiting", "VMs/s", kubernetes),
        row("One Celery task a VM, result ignored", "task", "VMs/s", kubernetes, ("empty_task", "an empty task")),
        row(
            "One Celery task a VM, result read",
            "task_results",
            "VMs/s",
            kubernetes,
            ("empty_task_results", "an empty task"),
        ),
        row("p50 of one `schedule`, idle", "p50", "ms", ("kubernetes_p50", "Kubernetes")),
        row("p99 of one `schedule`, idle", "p99", "ms", ("kubernetes_p99", "Kubernetes")),
        row("Redis memory for a VM, with its log", "bytes", "bytes"),
    ]
    print_table(["Path", "Berth", "Against"], rows)


def main() -> None:
    peer_help = (
        "a command that runs %s on as many hosts and prints JSON with burst.per_s, single.p50_ms and single.p99_ms"
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    parser.add_argument("--kubernetes", metavar="COMMAND", help=peer_help.replace("%s", "Kubernetes"))
    parser.add_argument("--nomad", metavar="COMMAND", help=peer_help.replace("%s", "Nomad"))
    options = parser.parse_args()
    hosts = fleet(options.hosts)

    def measure() -> dict[str, float]:
        peers = _peer_figures(options.kubernetes, options.nomad)
        return peers | bulk(hosts, workload(10 * len(hosts), "vm-")) | one_by_one(hosts, len(hosts) // 2)

    report(medians(options.runs, measure))


if __name__ == "__main__":
    main()
