"""Berth's rate through each interface, each on a fresh stack, from the first request to the last placement."""

import csv
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import redis
from celery import Celery

from bench.harness import Connection, Spec, Stack, in_processes, latency_ms, singles, stack, timed, wait_until
from scheduler import Client
from scheduler.settings import Settings

# The peers have as many, none of which waits for its placement.
WAITING_CALLERS = 16
CALLERS = 4
BATCH = 1000
IDLE_S = 20
EMPTY = "bench.empty"

Sender = Callable[[Sequence[Spec]], object]
Figures = dict[str, float]


def _batches(vms: Sequence[Spec]) -> Iterator[Spec]:
    return ({"vms": vms[start : start + BATCH]} for start in range(0, len(vms), BATCH))


def _producer(running: Stack) -> Any:
    return Celery(broker=running.url, backend=running.url, set_as_current=False)


def _client(running: Stack, *, wait: bool) -> Sender:
    berth = Client(running.url)
    return lambda vms: [berth.schedule(vm, wait=wait) for vm in vms]


def _http(running: Stack, path: str) -> Sender:
    connection = Connection(running)
    return lambda bodies: [connection.request(path, body) for body in bodies]


def _tasks(running: Stack, task: str, *, queue: str = "berth", results: bool) -> Sender:
    producer = _producer(running)

    def send(bodies: Sequence[Spec]) -> None:
        sent = [producer.send_task(task, kwargs=body, queue=queue, ignore_result=not results) for body in bodies]
        for result in sent if results else ():
            result.get(timeout=120)

    return send


def _in_batches(send: Sender) -> Sender:
    return lambda vms: send(list(_batches(vms)))


def _rate(running: Stack, vms: Sequence[Spec], prepare: Callable[[Stack], Sender], callers: int) -> float:
    running.wait_until_idle()
    goal = running.placed() + len(vms)
    began = in_processes(callers, vms, partial(prepare, running))
    running.wait_until_placed(goal)
    return len(vms) / (time.perf_counter() - began)


def bulk(hosts: list[Spec], vms: list[Spec]) -> Figures:
    figures = {}
    senders: dict[str, tuple[Callable[[Stack], Sender], int]] = {
        "many": (lambda running: Client(running.url).schedule_many, 1),
        "batch_tasks": (lambda running: _in_batches(_tasks(running, "berth.schedule_vms", results=False)), 1),
        "batch_results": (lambda running: _in_batches(_tasks(running, "berth.schedule_vms", results=True)), 1),
        "batch_http": (lambda running: _in_batches(_http(running, "/v1/batches")), 2),
    }
    for name, (prepare, callers) in senders.items():
        with stack(hosts) as running:
            figures[name] = _rate(running, vms, prepare, callers)
    with stack(hosts) as running:
        with (running.folder / "vms.csv").open("w", newline="") as file:
            csv.writer(file).writerows([list(vms[0]), *(vm.values() for vm in vms)])
        running.wait_until_idle()
        figures["import"] = len(vms) / timed(lambda: running.command("vm", "import", running.folder / "vms.csv"))
        running.wait_until_placed(len(vms))
    return figures


def one_by_one(hosts: list[Spec], vms: list[Spec]) -> Figures:
    """Also the memory of the stack: the most that it took after any of these."""
    figures = {"pss_mib": 0.0}
    senders: dict[str, tuple[Callable[[Stack], Sender], int]] = {
        "client": (partial(_client, wait=False), CALLERS),
        "client_waiting": (partial(_client, wait=True), WAITING_CALLERS),
        "http": (partial(_http, path="/v1/vms"), WAITING_CALLERS),
        "task": (partial(_tasks, task="berth.schedule_vm", results=False), CALLERS),
        "task_results": (partial(_tasks, task="berth.schedule_vm", results=True), CALLERS),
    }
    for name, (prepare, callers) in senders.items():
        with stack(hosts) as running:
            figures[name] = _rate(running, vms, prepare, callers)
            figures["pss_mib"] = max(figures["pss_mib"], running.pss_mib())
    return figures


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


def empty_tasks(vms: list[Spec]) -> Figures:
    """The most that Celery allows on workers like Berth's."""
    figures = {}
    with stack([]) as running, _empty_workers(running), redis.Redis.from_url(running.url) as server:
        for name, results in (("empty_task", False), ("empty_task_results", True)):
            running.wait_until_idle()
            began = in_processes(CALLERS, vms, partial(_tasks, running, EMPTY, queue=EMPTY, results=results))
            wait_until(lambda: not server.exists(EMPTY, "berth.unacked"))
            figures[name] = len(vms) / (time.perf_counter() - began)
    return figures


def at_rest(hosts: list[Spec]) -> Figures:
    """One request at a time, and then none."""
    with stack(hosts) as running, closing(Connection(running)) as connection:
        running.wait_until_idle()
        figures = {}
        figures["client_p50"], figures["client_p99"] = latency_ms(singles("a"), running.berth.schedule)
        figures["http_p50"], figures["http_p99"] = latency_ms(singles("b"), partial(connection.request, "/v1/vms"))
        time.sleep(2)
        before_s = running.cpu_s()
        time.sleep(IDLE_S)
        return figures | {"idle_percent": 100 * (running.cpu_s() - before_s) / IDLE_S}
