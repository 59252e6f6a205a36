"""What the benchmarks share: the workload, a stack with default settings, and the clock."""

import http.client
import multiprocessing
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import orjson
import psutil
import redis

from scheduler import Client
from scheduler.store.keys import STATE

Spec = dict[str, Any]
Item = TypeVar("Item")

BERTH = str(Path(sys.executable).with_name("berth"))
HOST_CPUS, HOST_GIB, HOSTS_PER_RACK = 64, 256, 40
WARM_UP, SAMPLES, PAUSE_S = 5, 200, 0.01
# CPUs and GiB, with their weights: the mix that the peers are given too.
SIZES = {(1, 2): 20, (2, 4): 20, (2, 8): 15, (4, 8): 15, (4, 16): 15, (8, 32): 10, (16, 64): 5}


def workload(count: int, prefix: str, seed: int = 1) -> list[Spec]:
    sizes = random.Random(seed).choices(list(SIZES), list(SIZES.values()), k=count)
    return [{"name": f"{prefix}{n}", "cpu": cpu, "memory": f"{gib}GiB"} for n, (cpu, gib) in enumerate(sizes)]


def fleet(count: int) -> list[Spec]:
    return [
        {
            "name": f"h{n}",
            "cpu": HOST_CPUS,
            "memory": f"{HOST_GIB}GiB",
            "labels": {"rack": f"r{n // HOSTS_PER_RACK}", "zone": f"z{n // HOSTS_PER_RACK % 3}", "arch": "x86_64"},
        }
        for n in range(count)
    ]


@dataclass
class Stack:
    url: str
    berth: Client
    environment: dict[str, str]
    folder: Path
    process: psutil.Process
    token: str

    @property
    def web_port(self) -> int:
        return int(self.environment["BERTH_WEB_PORT"])

    def command(self, *words: str | Path) -> None:
        subprocess.run([BERTH, *words], env=self.environment, check=True, stdout=subprocess.DEVNULL)

    def redis_bytes(self) -> int:
        with redis.Redis.from_url(self.url) as server:
            info: Any = server.info("memory")
        return int(info["used_memory"] - info["mem_clients_normal"] - info["mem_aof_buffer"])

    @property
    def server(self) -> psutil.Process:
        return next(child for child in self.process.children() if "-server" in child.name())

    def pss_mib(self) -> float:
        """Of all its processes; pages that they share are counted once."""
        return float(sum(each.memory_full_info().pss for each in [self.process, *self.process.children()]) / 2**20)

    def cpu_s(self) -> float:
        return float(sum(sum(each.cpu_times()[:2]) for each in [self.process, *self.process.children()]))

    def placer_mib(self) -> float:
        placer = next(child for child in self.process.children() if "placer@" in " ".join(child.cmdline()))
        return float(placer.memory_info().rss / 2**20)

    def placed(self) -> int:
        with redis.Redis.from_url(self.url) as server:
            count: Any = server.zcard(f"{STATE}scheduled")
        return int(count)

    def wait_until_idle(self) -> None:
        """Flower lags behind a burst, and would take processor time from the next measurement."""
        children = self.process.children()
        wait_until(lambda: max(child.cpu_percent(0.05) for child in children) < 30)

    def wait_until_placed(self, count: int) -> None:
        wait_until(lambda: self.placed() >= count)


class Connection:
    """One keep-alive connection. The standard library's client takes the least of the cores that Berth needs."""

    def __init__(self, running: Stack) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", running.web_port)
        self._headers = {"Authorization": f"Bearer {running.token}", "Content-Type": "application/json"}

    def request(self, path: str, body: object = None, method: str | None = None) -> http.client.HTTPResponse:
        method = method or ("GET" if body is None else "POST")
        self._connection.request(method, path, None if body is None else orjson.dumps(body), self._headers)
        response = self._connection.getresponse()
        text = response.read()
        if response.status >= 400:
            raise RuntimeError(f"{method} {path.partition('?')[0]}: {response.status} {text[:200]!r}")
        return response

    def sign_in(self, link: str) -> None:
        parts = urlsplit(link)
        cookie = self.request(f"{parts.path}?{parts.query}").getheader("Set-Cookie", "")
        self._headers["Cookie"] = cookie.partition(";")[0]

    def close(self) -> None:
        self._connection.close()


def wait_until(condition: Callable[[], bool], timeout_s: float = 300) -> None:
    give_up = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > give_up:
            raise TimeoutError("the benchmark did not finish")
        time.sleep(0.02)


def _spare_ports() -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as flower, socket.create_server(("127.0.0.1", 0)) as web:
        return {"BERTH_FLOWER_PORT": str(flower.getsockname()[1]), "BERTH_WEB_PORT": str(web.getsockname()[1])}


@contextmanager
def stack(hosts: Sequence[Spec], **settings: str) -> Iterator[Stack]:
    """`berth up` with its defaults: Flower on, and a private Redis that syncs every write. Ends with an audit."""
    with tempfile.TemporaryDirectory(prefix="berth-bench-") as folder:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("BERTH_")}
        # An installed Berth has its bytecode; without it, each command would compile its source again.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        environment |= {"BERTH_DATA_DIR": folder, "BERTH_LOG_FILE": f"{folder}/log", **_spare_ports(), **settings}
        with subprocess.Popen([BERTH, "up"], env=environment, stdout=subprocess.PIPE, text=True) as up:
            try:
                if not up.stdout or "ready" not in up.stdout.readline():
                    raise RuntimeError("berth up did not start")
                url = Path(folder, "redis-url").read_text().strip()
                berth = Client(url)
                running = Stack(url, berth, environment, Path(folder), psutil.Process(up.pid), berth.create_token())
                running.berth.add_hosts(hosts)
                # The first pass reads the fleet, as the peers do before their clock starts.
                running.berth.schedule(workload(1, "warm-up")[0])
                yield running
                if violations := running.berth.check().violations:
                    raise RuntimeError(f"the audit failed: {violations[0]}")
            finally:
                up.terminate()


def in_processes(
    callers: int, specs: Sequence[Spec], prepare: Callable[[], Callable[[Sequence[Spec]], object]]
) -> float:
    """Shares the specs out among processes. Returns the time at which they began, once all have finished."""
    context = multiprocessing.get_context("fork")
    start = context.Barrier(callers + 1)

    def call(share: Sequence[Spec]) -> None:
        send = prepare()
        start.wait()
        send(share)

    processes = [context.Process(target=call, args=(specs[n::callers],)) for n in range(callers)]
    for process in processes:
        process.start()
    start.wait()
    began = time.perf_counter()
    for process in processes:
        process.join()
        if process.exitcode:
            raise RuntimeError("a caller failed")
    return began


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def singles(prefix: str) -> list[Spec]:
    return workload(WARM_UP + SAMPLES, prefix, seed=2)


def latency_ms(requests: Sequence[Item], place: Callable[[Item], object]) -> tuple[float, float]:
    """p50 and p99 for the `singles`, with a pause so that each finds the system idle."""
    took_ms = []
    for request in requests:
        time.sleep(PAUSE_S)
        took_ms.append(1000 * timed(partial(place, request)))
    took_ms = sorted(took_ms[WARM_UP:])
    return statistics.median(took_ms), took_ms[SAMPLES * 99 // 100 - 1]


def medians(runs: int, measure: Callable[[], dict[str, float]]) -> dict[str, float]:
    results = [measure() for _ in range(runs)]
    return {name: statistics.median(result[name] for result in results) for name in results[0]}


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows))


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(table(titles, rows), flush=True)
