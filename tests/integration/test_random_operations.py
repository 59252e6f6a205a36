"""Random operations against a simple model. The model takes Berth's choice of host and predicts everything else."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from scheduler.control.placer import Placer
from scheduler.models.errors import ConflictError, NoCapacityError, NotFoundError, OverQuotaError
from tests.support import Rig, host, vm

HOSTS, NAMES = st.sampled_from(["h0", "h1", "h2"]), st.sampled_from([f"v{n}" for n in range(8)])
RACKS, SIZES = st.sampled_from(["r0", "r1"]), st.integers(1, 5)


@dataclass
class ModelVm:
    cpu: int
    gib: int
    rack: str | None
    apart: bool
    stopped: bool = False
    host: str | None = None
    recovering: bool = False

    def spec(self, name):
        return vm(
            name,
            self.cpu,
            self.gib,
            require={"rack": self.rack} if self.rack else {},
            apart={"set": "s", "by": "rack"} if self.apart else None,
        )


@dataclass
class ModelHost:
    cpu: int
    gib: int
    rack: str
    cordoned: bool = False
    dead: bool = False


class Operations(RuleBasedStateMachine):
    def __init__(self, server):
        super().__init__()
        self.rig = Rig(server)
        self.berth = self.rig.berth
        self.other_placer = Placer(self.rig.store, self.rig.settings)
        self.hosts, self.vms, self.quota = {}, {}, 99

    def teardown(self):
        self.rig.close()

    def free(self, name):
        there = [model for model in self.vms.values() if model.host == name]
        return self.hosts[name].cpu - sum(model.cpu for model in there), self.hosts[name].gib - sum(
            model.gib for model in there
        )

    def cpu_used(self):
        return sum(model.cpu for model in self.vms.values() if model.host)

    def over_quota(self, model):
        promised = 0 if model.recovering else sum(other.cpu for other in self.vms.values() if other.recovering)
        return self.cpu_used() + promised + model.cpu > self.quota

    def eligible(self, model):
        return [
            name for name, h in self.hosts.items() if not h.dead and not h.cordoned and model.rack in (None, h.rack)
        ]

    def fits(self, model, name):
        cpu, gib = self.free(name)
        taken = {self.hosts[other.host].rack for other in self.vms.values() if other.apart and other.host}
        apart = not model.apart or self.hosts[name].rack not in taken
        return (
            name in self.eligible(model)
            and cpu >= model.cpu
            and gib >= model.gib
            and apart
            and not self.over_quota(model)
        )

    @initialize()
    def begin(self):
        self.put_host("h0", 8, 8, "r0")

    @rule(name=HOSTS, cpu=st.integers(2, 10), gib=st.integers(2, 10), rack=RACKS)
    def put_host(self, name, cpu, gib, rack):
        self.berth.add_hosts([host(name, cpu, gib, labels={"rack": rack})])
        model = self.hosts.setdefault(name, ModelHost(cpu, gib, rack))
        model.cpu, model.gib, model.rack = cpu, gib, rack

    @rule(name=HOSTS, action=st.sampled_from(["cordon", "uncordon", "fence", "heartbeat", "remove_host"]))
    def change_host(self, name, action):
        there = [model for model in self.vms.values() if model.host == name]
        if name not in self.hosts or (action == "remove_host" and there):
            with pytest.raises(ConflictError if there else NotFoundError):
                getattr(self.berth, action)(name)
            return
        getattr(self.berth, action)(name)
        if action == "remove_host":
            del self.hosts[name]
        elif action.endswith("cordon"):
            self.hosts[name].cordoned = action == "cordon"
        else:
            self.hosts[name].dead = action == "fence"
            for model in there if action == "fence" else ():
                model.host, model.recovering = None, not model.stopped

    @rule(
        vms=st.dictionaries(
            NAMES, st.builds(ModelVm, SIZES, SIZES, st.none() | RACKS, st.booleans()), min_size=1, max_size=3
        )
    )
    def schedule(self, vms):
        specs = [model.spec(name) for name, model in vms.items()]
        if any(name in self.vms and self.vms[name].spec(name) != model.spec(name) for name, model in vms.items()):
            with pytest.raises(ConflictError):
                self.berth.schedule_many(specs, wait=False)
        else:
            self.berth.schedule_many(specs, wait=False)
            self.vms = vms | self.vms

    @rule(name=NAMES, action=st.sampled_from(["stop", "start", "delete", "delete"]))
    def change_vm(self, name, action):
        if name not in self.vms:
            with pytest.raises(NotFoundError):
                getattr(self.berth, action)(name)
            return
        getattr(self.berth, action)(name)
        self.vms[name].stopped = action == "stop"
        self.vms[name].recovering &= action == "start"
        if action == "delete":
            del self.vms[name]

    @rule(name=NAMES, cpu=SIZES)
    def resize(self, name, cpu):
        if model := self.vms.get(name):
            with suppress(NoCapacityError, OverQuotaError):
                self.berth.resize(name, cpu=cpu)
            more = cpu - model.cpu
            if (
                not model.host
                or more <= 0
                or (more <= self.free(model.host)[0] and self.cpu_used() + more <= self.quota)
            ):
                model.cpu = cpu

    @rule(cpu=st.sampled_from([4, 9, 99]))
    def set_quota(self, cpu):
        self.berth.add_tenants([{"name": "default", "quota": {"cpu": cpu}}])
        self.quota = cpu

    @rule()
    def let_the_other_worker_place(self):
        self.rig.placer, self.other_placer = self.other_placer, self.rig.placer

    def assert_reason_is_true(self, model, reason):
        code, eligible = reason.partition(":")[0], self.eligible(model)
        if code in ("no_capacity", "too_large"):
            cpu, gib = (
                int(found[1]) if (found := re.search(rf"(\d+) {unit}", reason)) else None for unit in ("cpu", "GiB")
            )
            has = self.free if code == "no_capacity" else lambda name: (self.hosts[name].cpu, self.hosts[name].gib)
            assert cpu in (None, model.cpu) and gib in (None, model.gib)
            assert not any((not cpu or has(name)[0] >= cpu) and (not gib or has(name)[1] >= gib) for name in eligible)
        elif code == "over_quota":
            assert self.over_quota(model) and f"quota of {self.quota} cpu" in reason
        elif code == "no_hosts":
            assert all(h.dead or h.cordoned for h in self.hosts.values())
        else:
            assert (code == "no_match" and not eligible) or (code == "apart" and model.apart)

    @invariant()
    def agrees_with_the_model(self):
        self.rig.deliver()
        stored = {found.name: found for found in self.berth.vms()}
        assert stored.keys() == self.vms.keys()
        for name, model in self.vms.items():
            if stored[name].host and not model.host:
                assert not model.stopped and self.fits(model, stored[name].host)
                model.host, model.recovering = stored[name].host, False
        for name, model in self.vms.items():
            state = "stopped" if model.stopped else "scheduled" if model.host else "pending"
            assert (stored[name].state, stored[name].host, stored[name].cpu) == (state, model.host, model.cpu)
            if state == "pending":
                assert not any(self.fits(model, candidate) for candidate in self.hosts)
                self.assert_reason_is_true(model, stored[name].reason)
        counts = Counter(model.host for model in self.vms.values())
        assert {found.name: found.vms for found in self.berth.hosts()} == {name: counts[name] for name in self.hosts}
        assert self.berth.check().violations == []


def test_random_operations_agree_with_the_model(redis_server):
    run_state_machine_as_test(
        lambda: Operations(redis_server), settings=settings(max_examples=60, stateful_step_count=50)
    )
