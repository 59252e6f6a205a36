import pytest

from scheduler import BerthError
from tests.support import host, vm

FILE = {
    "hosts": [host("h", labels={"rack": "r1", "net": ["a", "b"]}, overcommit={"cpu": 1.5})],
    "tenants": [{"name": "shop", "weight": 2, "quota": {"cpu": 10}}],
    "vms": [vm("a", 4, tenant="shop"), vm("b", 4, tenant="shop")],
}


def actions(changes):
    return [(change.action, change.name, change.detail) for change in changes if change.action != "keep"]


def test_a_dry_run_changes_nothing_and_applying_twice_changes_nothing_more(berth):
    assert len(actions(berth.apply(FILE, dry_run=True))) == 4
    assert list(berth.hosts()) == []
    assert ("add", "shop/a", "on h") in actions(berth.apply(FILE))
    assert actions(berth.apply(FILE)) == []


def test_size_priority_and_metadata_may_change_and_the_rest_is_kept(berth):
    berth.apply(FILE)
    changed = [vm("a", 9, tenant="shop", priority=3, metadata={"k": 1}), vm("b", 1, tenant="shop")]
    assert actions(berth.apply({"vms": changed})) == [
        ("change", "shop/a", "size, priority, metadata"),
        ("change", "shop/b", "size"),
    ]
    found = berth.get("a", "shop")
    assert (found.cpu, found.priority, found.metadata, berth.host("h").used["cpu"]) == (9, 3, {"k": 1}, 10)


def test_room_added_for_a_resize_is_not_taken_by_a_waiting_vm(rig, berth):
    berth.apply({"hosts": [host("h")], "vms": [vm("a", 8), vm("waiting", 8)]})
    berth.apply({"hosts": [host("h", 16)], "vms": [vm("a", 16)]})
    rig.deliver()
    assert (berth.get("a").cpu, berth.get("waiting").state) == (16, "pending")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"vms": [vm("a", 4, tenant="shop", require={"rack": "r1"})]}, "conflict: .* differs in its rules"),
        ({"vms": [vm("a", 6, tenant="shop"), vm("b", 5, tenant="shop")]}, "over_quota"),
        ({"vms": [vm("a", 4, 64, tenant="shop")]}, "no_capacity"),
        ({"vms": [vm("c"), vm("d", -1)]}, r"vms\[1\] \('d'\): cpu"),
        ({"vms": [vm("c"), vm("c")]}, "given 2 times"),
        ({"vm": []}, "did you mean 'vms'"),
    ],
)
def test_a_file_with_any_fault_changes_nothing(berth, wrong, message):
    berth.apply(FILE)
    before = list(berth.hosts()), list(berth.vms()), berth.tenants()
    with pytest.raises(BerthError, match=message):
        berth.apply({"hosts": [host("new")], "tenants": [{"name": "new"}], **wrong})
    assert (list(berth.hosts()), list(berth.vms()), berth.tenants()) == before
