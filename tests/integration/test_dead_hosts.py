import pytest

from scheduler.models.errors import ConflictError, NotFoundError
from scheduler.store import keys
from tests.support import host, vm


@pytest.fixture
def doomed(berth):
    """Host a is watched and will hold the VMs; b is static."""
    berth.add_hosts([host("a")])
    berth.heartbeat("a")

    def load(*vms):
        berth.schedule_many(vms)
        berth.add_hosts([host("b")])

    return load


def states(berth):
    return {found.name: found.state for found in berth.hosts()}


def test_a_host_is_dead_after_the_timeout_and_its_vms_are_placed_again(rig, berth, doomed):
    doomed(vm("v"))
    token = berth.get("v").token
    rig.elapse(50)
    assert (states(berth), berth.get("v").host) == ({"a": "alive", "b": "alive"}, "a")
    rig.elapse(15)
    assert (states(berth), berth.get("v").host) == ({"a": "dead", "b": "alive"}, "b")
    assert berth.get("v").token != token
    assert [entry.event for entry in berth.log("v")] == ["created", "placed", "recovering", "placed"]
    berth.heartbeat("a")
    assert berth.schedule(vm("new", 8)).host == "a"


def test_a_stopped_vm_stays_stopped_and_is_placed_again_on_start(rig, berth, doomed):
    doomed(vm("v"), vm("disk", storage="local"))
    berth.stop("v")
    berth.stop("disk")
    rig.elapse(65)
    assert [(found.state, found.host) for found in berth.vms()] == [("stopped", "a"), ("stopped", None)]
    assert berth.start("v").host == "b"
    assert berth.start("disk").state == "lost"


def test_a_shared_disk_moves_only_after_a_fence(rig, berth, doomed):
    doomed(vm("v", storage="shared"))
    rig.elapse(300)
    assert berth.get("v").state == "lost"
    assert "berth host fence a" in berth.get("v").reason
    with pytest.raises(ConflictError):
        berth.rebuild("v")
    berth.fence("a")
    rig.deliver()
    assert berth.get("v").host == "b"


def test_a_local_disk_is_lost_until_its_host_returns_or_it_is_rebuilt(rig, berth, doomed):
    doomed(vm("waits", storage="local"), vm("rebuilt", storage="local"))
    berth.fence("a")
    assert {found.state for found in berth.vms()} == {"lost"}
    assert berth.rebuild("rebuilt").host == "b"
    berth.heartbeat("a")
    assert [(found.state, found.host) for found in berth.vms()] == [("scheduled", "b"), ("scheduled", "a")]


def test_recovery_keeps_hard_rules(rig, berth):
    berth.add_hosts([host("a"), host("b")])
    berth.schedule_many([vm(name, apart={"set": "s"}) for name in "xy"])
    berth.fence(berth.get("x").host)
    rig.deliver()
    assert berth.get("x").reason.startswith("apart")


@pytest.mark.parametrize("gap", [600, -600])
def test_after_an_outage_or_a_clock_jump_every_host_gets_a_full_timeout(rig, berth, doomed, gap):
    doomed(vm("v"))
    rig.elapse(45)
    rig.skip(gap)
    rig.elapse(50)
    assert states(berth)["a"] == "alive"
    rig.elapse(15)
    assert states(berth)["a"] == "dead"


def test_a_restart_of_redis_gives_a_full_timeout_however_short_it_was(rig, berth, doomed, redis_server):
    doomed(vm("v"))
    rig.elapse(50)
    redis_server.stop()
    redis_server.start()
    rig.elapse(50)
    assert states(berth)["a"] == "alive"


@pytest.fixture
def five(berth):
    names = list("abcde")
    berth.add_hosts([host(name) for name in names])
    berth.heartbeat(*names)
    berth.schedule_many([vm(name, require={"host": [name, "e"]}, prefer={"host": name}) for name in "abc"])
    return names


def test_when_most_hosts_fall_silent_nothing_is_recovered_or_placed_on_them(rig, berth, five):
    # Staggered heartbeats: the first host is at its timeout before the others are.
    rig.elapse(10, beating="bcde")
    rig.elapse(600, beating="de")
    assert berth.status().mass_failure_guard
    assert list(states(berth).values()) == ["silent"] * 3 + ["alive"] * 2
    assert rig.hosts_of() == {"a": "a", "b": "b", "c": "c"}
    assert berth.schedule(vm("new", require={"host": "a"})).state == "pending"

    rig.elapse(50, beating="acde")
    assert not berth.status().mass_failure_guard
    assert (states(berth)["b"], berth.get("new").host) == ("alive", "a")
    rig.elapse(20, beating="acde")
    assert berth.get("b").host == "e"


def test_fencing_recovers_despite_the_guard(rig, berth, five):
    rig.elapse(100, beating="de")
    berth.fence("a", "b", "c")
    rig.deliver()
    assert set(rig.hosts_of().values()) == {"e"}


def test_two_silent_hosts_are_no_mass_failure(rig, berth):
    berth.add_hosts([host("a"), host("b")])
    berth.heartbeat("a", "b")
    rig.elapse(65)
    assert states(berth) == {"a": "dead", "b": "dead"}


def test_a_sweep_that_was_cut_off_is_finished_by_the_next(rig, berth):
    berth.add_hosts([host("a", 2000, 2000)])
    berth.schedule_many([vm(f"v{n}") for n in range(1500)])
    berth.add_hosts([host("b", 2000, 2000)])
    rig.store.hosts.fence(["a"])
    assert rig.store.connection.run("settle", {"batch": 100})["more"]
    rig.tick()
    assert set(rig.hosts_of().values()) == {"b"}


def test_beat_re_drives_a_lost_wake_up(rig, berth):
    berth.add_hosts([host("a")])
    berth.schedule(vm("v"), wait=False)
    assert rig.raw.delete("berth.placement")
    rig.tick()
    assert berth.get("v").host == "a"


def test_a_heartbeat_for_an_unknown_host_is_refused_whole(rig, berth):
    berth.add_hosts([host("a")])
    with pytest.raises(NotFoundError, match="'typo'"):
        berth.heartbeat("a", "typo")
    assert not rig.raw.exists(keys.HEARTBEATS)
