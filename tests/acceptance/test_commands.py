import json
import random

import pytest

from scheduler.store import keys
from tests.support import host, vm

FLEET = """
hosts:
  - {name: kvm-01, cpu: 8, memory: 32GiB, labels: {rack: r1}}
  - {name: kvm-02, cpu: 8, memory: 32GiB, labels: {rack: r2}}
tenants:
  - {name: shop, weight: 2, quota: {cpu: 100}}
vms:
  - {name: "[bold]db", tenant: shop, cpu: 4, memory: 16GiB, require: {rack: r1}}
"""


def test_an_operators_session(stack):
    def out(line):
        return stack.run(*line.split()).stdout

    (stack.folder / "fleet.yaml").write_text(FLEET)
    assert "4 to add (dry run)" in out("apply fleet.yaml --dry-run")
    assert "shop/[bold]db  on kvm-01" in out("apply fleet.yaml")
    assert out("vm create web --cpu 6 --memory 4GiB --apart web:rack") == "web is scheduled on kvm-02\n"
    assert "no_capacity" in out("vm create big --cpu 8 --memory 1GiB")
    assert "kvm-01        4 cpu" in out("vm explain big")
    assert "placed   on kvm-02 by pack" in out("vm show web")
    assert out("host cordon kvm-02") == "kvm-02 is alive, cordoned\n"
    assert "2 more VMs of 2 cpu, 1 GiB memory would fit" in out("capacity --cpu 2 --memory 1GiB")
    assert [found["name"] for found in json.loads(out("whatif --lose rack=r1 --json"))["stranded"]] == ["[bold]db"]
    assert "survives 0 of 2" in out("whatif --each rack")
    assert "1 pending, 2 scheduled" in out("status")
    assert "[bold]db  shop" in out("vm list")
    assert "4 / 8" in out("host list")
    assert "shop     2" in out("tenant list")
    assert (
        json.loads(out("host show kvm-01 --json")).items()
        >= {"state": "alive", "cpu": 8, "labels": {"rack": "r1"}}.items()
    )
    assert out("vm stop web") == "web is stopped on kvm-02\n"
    assert out("vm delete [bold]db --tenant shop") == "[bold]db is deleted\n"
    assert stack.berth.wait("big").host == "kvm-01"


def test_an_import_places_everything_and_one_with_a_bad_row_changes_nothing(stack):
    sizes = random.Random(1).choices(["1,1792MiB", "2,3584MiB", "8,14336MiB"], [6, 3, 1], k=5000)
    rows = "name,cpu,memory,colour\n" + "".join(f"vm-{n},{size},red\n" for n, size in enumerate(sizes))
    (stack.folder / "hosts.csv").write_text("name,cpu,memory\n" + "".join(f"h{n},32,128GiB\n" for n in range(500)))
    (stack.folder / "bad.csv").write_text(rows + "last,1.5,1GiB\n")
    (stack.folder / "vms.csv").write_text(rows)
    assert stack.run("host", "import", "hosts.csv").stdout == "500 hosts: 500 added\n"
    assert "row 5002: cpu" in stack.run("vm", "import", "bad.csv", status=1).stderr
    assert stack.run("vm", "list", "--json").stdout == "[]\n"
    done = stack.run("vm", "import", "vms.csv")
    assert done.stdout == "5,000 VMs: 5,000 scheduled\n"
    assert "'colour' is ignored" in done.stderr
    assert len(json.loads(stack.run("vm", "list", "--json").stdout)) == 5000
    assert stack.run("check").stdout == "ok: 500 hosts, 5,000 VMs\n"

    stack.raw.hincrby(keys.HOST + "h0", "used:cpu", -1)
    assert "host:h0 counts" in stack.run("check", status=1).stdout
    stack.raw.hincrby(keys.HOST + "h0", "used:cpu", 1)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("vm show nobody", 1, "not_found"),
        ("vm create a --cpu 1 --memory 4", 1, "memory: '4' has no unit"),
        ("host import missing.csv", 1, "missing.csv: No such file"),
        ("vm list --colour", 2, "--colour"),
    ],
)
def test_an_error_is_one_line_on_standard_error(stack, line, status, message):
    done = stack.run(*line.split(), status=status)
    [error] = done.stderr.splitlines()
    assert message in error
    assert done.stdout == ""


def test_simulated_hosts_run_guests_and_are_drained_by_the_workers(stack):
    driver = {"type": "simulated", "boot_time": 0.3}
    stack.berth.apply({"hosts": [host("a", driver=driver)], "vms": [vm(f"v{n}") for n in range(5)]})
    stack.berth.add_hosts([host("b", driver=driver)])
    stack.berth.wait("v0", "running", timeout=30)
    assert stack.run("host", "drain", "a").stdout.endswith("a is empty\n")
    assert {(found.state, found.host) for found in stack.berth.vms()} == {("running", "b")}
    assert "v1 stays: no_match" in stack.run("host", "drain", "b", status=1).stdout
    stack.berth.uncordon("a")
    assert stack.run("vm", "migrate", "v1").stdout == "v1 is running on a\n"
