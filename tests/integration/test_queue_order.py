from collections import Counter

import pytest

from scheduler.control import placer
from scheduler.placement import backlog
from tests.support import host, vm, wait_until


def placed_by_tenant(berth):
    return Counter(found.tenant for found in berth.vms(state="scheduled"))


def test_priority_then_arrival_and_a_misfit_blocks_nobody(rig, berth):
    for name, cpu, priority in [
        ("huge", 99, 9),
        ("old", 2, 0),
        ("new", 3, 0),
        ("urgent", 4, 5),
        ("low", 1, -1),
        ("last", 2, 0),
    ]:
        berth.schedule(vm(name, cpu, priority=priority))
    berth.add_hosts([host("h", 7)])
    rig.deliver()
    assert set(rig.hosts_of(state="scheduled")) == {"urgent", "old", "low"}


def test_priority_holds_across_the_whole_of_a_long_batch(berth):
    berth.add_hosts([host("h")])
    made = berth.schedule_many([vm(f"v{n}", priority=n) for n in range(3000)])
    assert [found.name for found in made if found.host] == [f"v{n}" for n in range(2992, 3000)]


@pytest.mark.parametrize("each", [30, 3000])
def test_tenants_share_by_weight_whatever_their_priorities(rig, berth, each):
    berth.add_tenants([{"name": "heavy", "weight": 2}])
    berth.schedule_many([vm(f"v{n}", tenant="light", priority=100) for n in range(each)])
    berth.schedule_many([vm(f"v{n}", tenant="heavy") for n in range(each)])
    berth.add_hosts([host("h", each, 10**5)])
    rig.deliver()
    assert placed_by_tenant(berth) == {"heavy": 2 * each // 3, "light": each // 3}


def test_the_share_is_that_of_the_dominant_resource(rig, berth):
    berth.schedule_many(
        [vm(f"v{n}", 1, 4, tenant="memory") for n in range(9)] + [vm(f"v{n}", 3, 1, tenant="cpu") for n in range(9)]
    )
    berth.add_hosts([host("h", 9, 18)])
    rig.deliver()
    assert placed_by_tenant(berth) == {"memory": 3, "cpu": 2}


def test_a_flood_delays_another_tenant_by_no_more_than_a_pass(rig, berth):
    berth.add_hosts([host("h", 10**6, 10**6)])
    berth.schedule(vm("large", 500_000, tenant="other"))
    berth.schedule_many([vm(f"v{n}", tenant="flood") for n in range(5 * placer.BATCH)], wait=False)
    berth.schedule(vm("one", tenant="other"), wait=False)
    assert rig.placer.run_pass().more
    assert berth.get("one", "other").host == "h"


def test_recovery_goes_before_any_priority_or_share(rig, berth):
    berth.add_hosts([host("a"), host("b")])
    berth.schedule_many([vm("victim", 8, tenant="rich"), vm("stays", 8, tenant="rich")])
    berth.schedule(vm("eager", 8, tenant="poor", priority=2**31 - 1))
    berth.fence(berth.get("victim", "rich").host)
    rig.deliver()
    berth.add_hosts([host("c")])
    rig.deliver()
    assert (berth.get("victim", "rich").host, berth.get("eager", "poor").host) == ("c", None)


@pytest.fixture
def starving(rig, berth):
    """Host a has 2 CPUs free, b has none, and a VM of 8 has waited long enough."""
    rig.configure(hold_after=0.05)
    berth.add_hosts([host("a"), host("b")])
    berth.schedule_many(
        [vm(f"{name}{n}", 2, require={"host": name}) for name, count in (("a", 3), ("b", 4)) for n in range(count)]
    )
    berth.schedule(vm("large", 8))
    [hold] = wait_until(lambda: rig.tick() or berth.status().holds)
    return hold


def test_room_is_held_on_the_closest_host_so_that_small_vms_cannot_starve_a_large_one(rig, berth, starving):
    assert (starving.vm, starving.host) == ("default/large", "a")
    assert berth.explain("large").hold == berth.host("a").hold == starving
    for number in range(3):
        assert berth.schedule(vm(f"small{number}", 2, priority=9)).reason.startswith("held")
        berth.delete(f"a{number}")
        rig.deliver()
    assert berth.get("large").host == "a"
    assert berth.status().holds == []
    assert berth.get("small0").reason.startswith("no_capacity")


def test_a_hold_gives_way_to_recovery(rig, berth, starving):
    berth.add_hosts([host("doomed", 2)])
    assert berth.schedule(vm("victim", 2)).host == "doomed"
    berth.fence("doomed")
    rig.deliver()
    assert berth.get("victim").host == "a"


def test_a_hold_ends_with_its_vm(rig, berth, starving):
    berth.schedule(vm("small", 2))
    berth.delete("large")
    rig.deliver()
    assert berth.get("small").host == "a"


def test_a_hold_expires(rig, berth):
    rig.configure(hold_after=1, hold_for=0.3)
    berth.add_hosts([host("a")])
    berth.schedule_many([vm("resident", 4), vm("large", 8)])
    wait_until(lambda: rig.tick() or berth.status().holds)
    berth.schedule(vm("small", 2))
    wait_until(lambda: rig.tick() or berth.get("small").host)


def test_holds_are_few_and_never_for_a_vm_that_room_would_not_help(rig, berth):
    rig.configure(hold_after=0.05)
    berth.add_hosts([host(f"h{n}") for n in range(20)])
    berth.add_tenants([{"name": "capped", "quota": {"cpu": 1}}])
    berth.schedule_many([vm(f"r{n}", 5) for n in range(20)])
    hopeless = [vm("huge", 9), vm("picky", 8, require={"rack": "none"}), vm("over", 8, tenant="capped")]
    berth.schedule_many(hopeless)
    berth.schedule_many([vm(f"large{n}", 8, 2 + n) for n in range(5)])
    wait_until(lambda: rig.tick() or len(berth.status().holds) > 1)
    assert {hold.vm for hold in berth.status().holds} == {"default/large0", "default/large1"}


@pytest.mark.parametrize("kind", ["apart", "together", "gang"])
def test_more_blocked_lots_than_a_pass_reads_block_nobody_and_let_the_placer_rest(rig, berth, kind):
    berth.add_hosts([host("a", 1000, 1000), host("b", 1000, 1000)])
    berth.schedule(vm("unrelated"))
    for number in range(3 * backlog.LOTS_PER_TENANT):
        if kind == "gang":
            berth.schedule_many([vm(f"g{number}-{n}", 501) for n in range(3)], gang=True)
        elif kind == "apart":
            berth.schedule_many([vm(f"s{number}-{n}", apart={"set": f"s{number}"}) for n in range(3)])
        else:
            for name in "ab":
                berth.schedule(vm(f"{name}{number}", require={"host": name}, together={"set": f"s{number}"}))
    berth.delete("unrelated")
    berth.schedule(vm("next"), wait=False)
    assert not all(rig.placer.run_pass().more for _ in range(10))
    assert berth.get("next").host
