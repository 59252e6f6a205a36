import csv
import json
import random
import subprocess

from scheduler.models.specs import HostSpec, TraceVm
from scheduler.simulator import simulate
from tests.support import BERTH, clean_environment, host, vm


def test_departures_come_first_then_file_order_and_a_misfit_is_dropped():
    trace = [
        vm("late", 8, arrives=10),
        vm("first", 8, departs=10),
        vm("dropped", 8),
        vm("blink", 8, arrives=99, departs=99),
    ]
    run = simulate([HostSpec(**host("h"))], [TraceVm(**row) for row in trace], "pack")
    assert run.hosts == ["h", "h", None, None]
    assert (run.summary.cpu_at_first_rejection, run.summary.cores_rejected) == (100, 50)


def test_pack_fills_a_mixed_fleet_further_than_the_other_policies():
    hosts = [HostSpec(**host(f"h{n}", *[(32, 64), (32, 256), (64, 128), (32, 128)][n % 4])) for n in range(80)]
    sizes = random.Random(5).choices([(1, 2), (2, 4), (4, 8), (2, 14), (8, 16), (8, 56)], [40, 25, 15, 8, 8, 4], k=1800)
    trace = [TraceVm(**vm(f"v{n}", *size)) for n, size in enumerate(sizes)]
    filled = {
        policy: simulate(hosts, trace, policy).summary.cpu_at_first_rejection
        for policy in ("pack", "spread", "first-fit")
    }
    assert filled["pack"] >= 98
    assert max(filled["spread"], filled["first-fit"]) < 92


def test_the_command_compares_policies_plots_and_writes_placements_without_a_server(tmp_path):
    (tmp_path / "hosts.csv").write_text("name,cpu,memory\nh1,4,8GiB\n")
    (tmp_path / "vms.csv").write_text("name,cpu,memory,arrives,departs\n=a,4,1GiB,0,\nb,1,1GiB,1,\n")

    def run(*options):
        command = [BERTH, "simulate", "hosts.csv", "vms.csv", "--json", *options]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=clean_environment()))

    assert run("--placements", "out.csv")["rejected"] == 1
    assert list(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [
        ["name", "host"],
        ["'=a", "h1"],
        ["b", ""],
    ]
    assert [replay["policy"] for replay in run("--policy", "all", "--plot", "use.png")] == [
        "pack",
        "spread",
        "first-fit",
    ]
    assert (tmp_path / "use.png").read_bytes().startswith(b"\x89PNG")
