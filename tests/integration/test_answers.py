import random

import pytest

from scheduler.models.specs import HostSpec, TraceVm
from scheduler.simulator import simulate
from tests.support import host, vm


def test_explain_counts_what_each_step_removes_and_names_the_nearest_misses(berth):
    arm, x86 = {"arch": "arm"}, {"arch": "x86"}
    berth.add_hosts(
        [
            host("closed", labels=x86),
            host("arm", labels=arm),
            host("near", 8, 15, labels=x86),
            host("far", 2, 4, labels=x86),
        ]
    )
    berth.cordon("closed")
    berth.schedule_many([vm("ahead", 99, priority=1), vm("a", 4, 16, require=x86), vm("behind", 99)])
    answer = berth.explain("a")
    assert answer.removed == {"cordoned": 1, "require arch=x86": 1, "cpu": 1, "memory": 1}
    assert [(miss.host, miss.short) for miss in answer.nearest_misses[:2]] == [
        ("near", {"memory_mib": 1024}),
        ("far", {"cpu": 2, "memory_mib": 12288}),
    ]
    assert (answer.candidates, answer.queue.position) == (0, 2)


def test_explain_gives_the_policy_and_rules_of_a_placed_vm(rig, berth):
    rig.configure(policy="spread")
    berth.add_hosts([host("h", labels={"rack": "r1"})])
    berth.schedule(vm("a", 8, require={"rack": "r1"}, prefer={"ssd": True}, apart={"set": "s"}))
    answer = berth.explain("a")
    assert (answer.policy, answer.candidates) == ("spread", 1)
    assert answer.rules == {"require rack=r1": True, "apart by host in set s": True, "prefer ssd=true": False}


def test_capacity_says_how_many_fit_and_what_is_stranded(berth):
    berth.add_hosts([host("a", 8, 32), host("b", 8, 8), host("closed")])
    berth.cordon("closed")
    berth.schedule(vm("v", 2, 8, require={"host": "b"}))
    answer = berth.capacity({"cpu": 3, "memory": "4GiB"})
    cpu = answer.resources["cpu"]
    assert (answer.fits, cpu.offered, cpu.used, cpu.free, cpu.stranded) == (2, 24, 2, 14, 8)
    assert berth.capacity().resources["cpu"].stranded == 6
    assert sum(bool(found.host) for found in berth.schedule_many([vm(f"w{n}", 3, 4) for n in range(4)])) == answer.fits


def random_vms(chance, count):
    for number in range(count):
        rule = chance.choice(
            [{}, {}, {"apart": {"set": f"a{number // 12}", "by": "rack"}}, {"together": {"set": f"t{number // 9}"}}]
        )
        more = {
            "tenant": chance.choice("xyz"),
            "priority": chance.randrange(3),
            "storage": chance.choice([None] * 8 + ["shared", "local"]),
        }
        yield vm(f"v{number}", chance.choice([1, 2, 4, 8]), chance.choice([2, 4, 16]), **rule, **more)


@pytest.mark.parametrize(
    ("policy", "hosts", "seed"), [("pack", 16, 1), ("spread", 16, 2), ("first-fit", 16, 3), ("pack", 400, 4)]
)
def test_whatif_changes_nothing_and_agrees_with_what_then_happens(rig, berth, policy, hosts, seed):
    rig.configure(policy=policy)
    names = [f"h{n}" for n in range(hosts)]
    berth.add_hosts([host(name, 64, 128, labels={"rack": f"r{n % 4}"}) for n, name in enumerate(names)])
    berth.add_tenants([{"name": "x", "weight": 3}])
    made = berth.schedule_many(random_vms(random.Random(seed), 14 * hosts))
    for found in made[::10]:
        berth.stop(found.name, found.tenant)
    for found in list(berth.vms(state="pending")):
        berth.delete(found.name, found.tenant)
    berth.heartbeat(*names)
    before = list(berth.vms())

    each = berth.whatif_each("rack")
    loss = berth.whatif("rack=r1")
    assert each[1] == loss
    assert list(berth.vms()) == before
    assert loss.recovered and loss.stranded and loss.stopped

    rig.configure(policy=policy)
    rig.elapse(70, beating=[name for name in names if name not in loss.hosts])
    foretold = {found.id: (found.state, found.host) for found in loss.recovered + loss.stranded + loss.stopped}
    assert {found.id: (found.state, found.host) for found in berth.vms() if found.id in foretold} == foretold
    assert foretold.keys() == {found.id for found in before if found.host in loss.hosts}


def test_whatif_knows_about_the_guard_and_fences(berth):
    berth.add_hosts([host(name, labels={"rack": "r1"}) for name in "abc"])
    berth.schedule_many([vm("v"), vm("disk", storage="shared")])
    berth.add_hosts([host("spare")])
    assert [found.name for found in berth.whatif("rack=r1").stranded] == ["disk"]
    berth.heartbeat("a", "b", "c")
    assert berth.whatif("rack=r1").mass_failure_guard
    assert not berth.whatif("rack=r1").recovered
    assert berth.whatif("rack=r1", fenced=True).survives


def test_the_live_pipeline_chooses_as_the_simulator_does(berth):
    hosts = [host(f"h{n}", *[(32, 64), (32, 256), (64, 128)][n % 3]) for n in range(90)]
    sizes = random.Random(2).choices([(1, 2), (2, 4), (4, 28), (8, 16)], [9, 5, 1, 2], k=2500)
    vms = [vm(f"v{n}", *size) for n, size in enumerate(sizes)]
    berth.add_hosts(hosts)
    simulated = simulate([HostSpec(**row) for row in hosts], [TraceVm(**row) for row in vms], "pack").hosts
    assert None in simulated
    assert [found.host for found in berth.schedule_many(vms)] == simulated
