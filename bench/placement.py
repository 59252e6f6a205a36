"""What rules, a backlog and many shapes cost, against the plain workload: python -m bench.placement --help"""

import argparse
import random
from collections.abc import Sequence
from functools import partial

from bench.harness import HOST_CPUS, Spec, fleet, medians, print_table, stack, timed, workload

SHAPES = 5000


def with_rules(vms: Sequence[Spec]) -> list[Spec]:
    """Every VM has `require`, `prefer` and a set rule. Sets have five members and take turns at four kinds of rule."""
    kinds = [("apart", "host", False), ("apart", "rack", False), ("apart", "zone", True), ("together", "rack", False)]
    ruled = []
    for number, vm in enumerate(vms):
        group = number // 5
        kind, by, soft = kinds[group % len(kinds)]
        rule = {kind: {"set": f"s{group}", "by": by, "soft": soft}}
        ruled.append({**vm, "require": {"arch": "x86_64"}, "prefer": {"zone": f"z{group % 3}"}, **rule})
    return ruled


def with_many_shapes(vms: Sequence[Spec]) -> list[Spec]:
    chance = random.Random(3)
    shapes = [(1 + n % 8, 1024 + 37 * (n // 8)) for n in range(SHAPES)]
    return [{"name": vm["name"], "cpu": cpu, "memory_mib": mib} for vm in vms for cpu, mib in [chance.choice(shapes)]]


def misfits(count: int) -> list[Spec]:
    """In 1,000 shapes, none of which any host can take."""
    return [{"name": f"misfit{n}", "cpu": HOST_CPUS + 1 + n % 1000, "memory": "8GiB"} for n in range(count)]


def measure(hosts: list[Spec], count: int) -> dict[str, float]:
    vms = workload(count, "vm-")
    cases = {
        "No rules": ([], vms),
        "Rules on every VM": ([], with_rules(vms)),
        f"{2 * count:,} VMs waiting that cannot fit": (misfits(2 * count), vms),
        f"{SHAPES:,} distinct sizes": ([], with_many_shapes(vms)),
    }
    figures = {}
    for name, (waiting, requests) in cases.items():
        with stack(hosts) as running:
            running.berth.schedule_many(waiting)
            figures[name] = count / timed(partial(running.berth.schedule_many, requests))
            running.wait_until_placed(count)
            figures[f"{name} MiB"] = running.placer_mib()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    options = parser.parse_args()
    figures = medians(options.runs, lambda: measure(fleet(options.hosts), 5 * options.hosts))
    rows = [
        [name, f"{rate:,.0f}", f"{rate / figures['No rules']:.0%}", f"{figures[f'{name} MiB']:.0f} MiB"]
        for name, rate in figures.items()
        if not name.endswith("MiB")
    ]
    print_table(["`schedule_many` with", "VMs/s", "Of the first row", "Placer's memory"], rows)


if __name__ == "__main__":
    main()
