"""`berth up`, `berth agent` and real guests on two real libvirt daemons."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from xml.etree.ElementTree import fromstring

import pytest

from scheduler.models.errors import UnavailableError
from tests.libvirt_hosts import boots, downloads, libvirt_hosts, serve_image, ticks
from tests.support import BERTH, send, wait_until

pytestmark = pytest.mark.libvirt

FOREIGN = "<domain type='qemu'><name>legacy</name><memory unit='MiB'>48</memory><os><type>hvm</type></os></domain>"


def guest(name, image="ticker", **more):
    return {"name": name, "cpu": 1, "memory": "32MiB", "disk": "16MiB", "image": image, **more}


class Site:
    def __init__(self, stack, hosts, cleanup):
        self.stack, self.berth, self._cleanup = stack, stack.berth, cleanup
        self.hosts, self.agents = {host.name: host for host in hosts}, {}
        self.images = {kind: serve_image(kind) for kind in ("ticker", "obedient", "poweroff")}
        self.berth.apply({"images": [asdict(image) for image in self.images.values()]})

    def agent_command(self, name):
        host = self.hosts[name]
        pool = ["--pool-path", host.pool_dir, "--shared" if host.settings.shared else "--local"]
        return [BERTH, "agent", "--name", name, "--uri", host.uri, *pool, "--overcommit", "cpu=8"]

    def start_agent(self, name):
        agent = subprocess.Popen(
            self.agent_command(name), env=self.stack.environment, stdout=subprocess.PIPE, text=True
        )
        self.agents[name] = self._cleanup.enter_context(agent)
        self._cleanup.callback(agent.kill)
        assert "ready" in agent.stdout.readline()
        wait_until(lambda: self.berth.host(name).ready)

    def run(self, *specs):
        self.berth.schedule_many(specs)
        for spec in specs:
            self.berth.wait(spec["name"], "running")
            self.wait_for_ticks(spec["name"])

    def console(self, name):
        try:
            return self.berth.console(name)
        except UnavailableError:
            return ""

    def wait_for_ticks(self, name):
        before = ticks(wait_until(lambda: self.console(name)))
        wait_until(lambda: ticks(self.console(name)) > before)

    def domains(self, host, active=True):
        with self.hosts[host].connect() as connection:
            return {
                domain.name(): domain.ID() for domain in connection.listAllDomains() if domain.isActive() or not active
            }

    def events(self, name):
        return [entry.event for entry in self.berth.log(name)]


@pytest.fixture
def site(up):
    with ExitStack() as cleanup:

        def start(count=1, shared=False, **settings):
            hosts = cleanup.enter_context(libvirt_hosts(count, shared))
            made = Site(up(**settings), hosts, cleanup)
            made.start_agent("a")
            return made

        yield start


def test_a_celery_task_leads_to_a_guest_that_outlives_every_restart_without_rebooting(site):
    site = site()
    with site.stack.producer() as app:
        assert send(app, "schedule_vm", **guest("web")).get(30)["host"] == "a"
    site.berth.wait("web", "running")
    site.wait_for_ticks("web")
    domains = site.domains("a")
    assert "BOOT 01" in site.stack.run("vm", "console", "web").stdout
    assert json.loads(site.stack.run("vm", "show", "web", "--json").stdout)["guest"]["vnc_port"]

    second = subprocess.run(
        site.agent_command("a"), env=site.stack.environment, capture_output=True, text=True, timeout=60
    )
    assert (second.returncode, "another agent is running" in second.stderr) == (1, True)
    site.agents["a"].kill()
    site.hosts["a"].stop_daemon()
    last_heartbeat_ms = site.berth.host("a").last_heartbeat_ms
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(site.start_agent, "a")
        try:
            wait_until(lambda: (host := site.berth.host("a")).last_heartbeat_ms > last_heartbeat_ms and not host.ready)
        finally:
            site.hosts["a"].start_daemon()
        starting.result()
    site.stack.stop()
    site.stack.start()
    site.wait_for_ticks("web")
    site.run(guest("after"))
    assert (boots(site.console("web")), site.events("web")) == ([1], ["created", "placed", "running"])
    assert site.domains("a").items() >= domains.items()
    assert downloads(site.images["ticker"]) == 1


def test_stop_start_reboot_resize_crash_shutdown_and_delete(site):
    site = site()
    berth = site.berth
    site.run(guest("polite", "obedient"))
    berth.schedule(guest("quitter", "poweroff"))
    berth.resize("polite", memory="48MiB")
    berth.stop("polite")
    berth.wait("polite", "stopped", timeout=30)
    assert berth.wait("quitter", "stopped").reason.startswith("shut_down")

    berth.start("polite")
    wait_until(lambda: boots(site.console("polite")) == [1, 2])
    [name] = site.domains("a")
    with site.hosts["a"].connect() as connection:
        assert connection.lookupByName(name).maxMemory() == 48 * 1024
    berth.reboot(berth.wait("polite", "running").name, force=True)
    wait_until(lambda: boots(site.console("polite")) == [1, 2, 3])
    site.hosts["a"].kill_guest(name)
    wait_until(lambda: boots(site.console("polite")) == [1, 2, 3, 4])
    assert "crashed" in site.events("polite")

    site.run(guest("deaf"))
    assert len(list(site.hosts["a"].pool_dir.glob("*.qcow2"))) == 3
    berth.stop("deaf", grace=1)
    berth.wait("deaf", "stopped")
    assert boots(site.console("quitter")) == [1]
    for name in ("polite", "quitter", "deaf"):
        berth.delete(name)
    wait_until(lambda: not list(berth.vms()))
    assert site.domains("a", active=False) == {}
    assert not list(site.hosts["a"].pool_dir.glob("*.qcow2"))
    assert "stop it first" in site.stack.run("host", "remove", "a", status=1).stderr


def test_a_guest_that_cannot_start_fails_with_the_cause(site):
    site = site()
    site.berth.apply({"images": [asdict(site.images["ticker"]) | {"name": "forged", "checksum": "0" * 64}]})
    site.berth.schedule(guest("v", "forged"))
    assert "checksum" in site.berth.wait("v", "failed").reason
    assert site.events("v").count("start_failed") == 3


@pytest.mark.parametrize("shared", [True, False], ids=["shared", "local"])
def test_a_drain_moves_a_running_guest_without_a_reboot(site, shared):
    site = site(2, shared)
    site.run(guest("v"))
    site.start_agent("b")
    assert "default/v  a     b   live" in site.stack.run("host", "drain", "a", "--dry-run").stdout
    assert site.stack.run("host", "drain", "a").stdout.endswith("a is empty\n")
    assert (site.berth.get("v").state, site.berth.get("v").host) == ("running", "b")
    site.wait_for_ticks("v")
    assert boots(site.console("v")) in ([], [1])
    wait_until(lambda: not site.domains("a", active=False))

    site.berth.uncordon("a")
    assert site.stack.run("vm", "migrate", "v").stdout == "v is running on a\n"
    # The disk came along both ways: its count of boots goes on from one.
    site.berth.reboot("v", force=True)
    wait_until(lambda: boots(site.console("v"))[-1:] == [2])


@pytest.mark.parametrize("victim", ["a", "b"])
def test_a_migration_that_loses_an_agent_ends_with_one_running_copy(site, victim):
    site = site(2)
    site.run(guest("v"))
    site.start_agent("b")
    site.berth.migrate("v")
    wait_until(lambda: site.stack.raw.hget("berth:1:vm:default/v", "sending") or site.berth.get("v").host == "b")
    site.agents[victim].kill()
    site.start_agent(victim)
    host = site.berth.wait("v", "running").host
    site.wait_for_ticks("v")
    wait_until(lambda: [len(site.domains(name, active=False)) for name in "ab"] == [name == host for name in "ab"])
    assert "crashed" not in site.events("v")


def test_guests_on_shared_storage_when_an_agent_freezes(site, tmp_path):
    permit = tmp_path / "permit"
    fence = json.dumps(
        [sys.executable, "-c", f"import os, sys; sys.exit(not os.path.exists({str(permit)!r} + sys.argv[1]))"]
    )
    site = site(2, True, BERTH_HOST_TIMEOUT=4, BERTH_SWEEP_INTERVAL=0.5, BERTH_FENCE_COMMAND=fence)
    site.run(guest("disk"))
    [disk_domain] = site.domains("a")
    site.run(guest("throwaway", storage="ephemeral"))
    site.start_agent("b")
    site.agents["a"].send_signal(signal.SIGSTOP)

    wait_until(lambda: (vm := site.berth.get("throwaway")).host == "b" and vm.state == "running")
    wait_until(lambda: "fence_failed host=a" in site.stack.log.read_text())
    assert (site.berth.get("disk").state, len(site.domains("a")), len(site.domains("b"))) == ("lost", 2, 1)
    # What a real fence does to the guest.
    site.hosts["a"].kill_guest(disk_domain)
    permit.with_name("permita").touch()
    wait_until(lambda: (vm := site.berth.get("disk")).host == "b" and vm.state == "running")
    wait_until(lambda: boots(site.console("disk"))[-1:] == [2])

    site.agents["a"].send_signal(signal.SIGCONT)
    wait_until(lambda: not site.domains("a", active=False))
    site.wait_for_ticks("disk")
    assert (
        site.events("disk").count("running"),
        boots(site.console("disk"))[-1],
        boots(site.console("throwaway")),
    ) == (2, 2, [1])


def test_a_guest_on_a_local_disk_is_lost_and_comes_back_with_its_data(site):
    site = site(2, BERTH_HOST_TIMEOUT=4, BERTH_SWEEP_INTERVAL=0.5)
    site.run(guest("db"), guest("rebuilt"))
    site.start_agent("b")
    site.agents["a"].send_signal(signal.SIGSTOP)
    site.berth.wait("db", "lost")
    assert site.berth.rebuild("rebuilt").host == "b"
    for name in site.domains("a"):
        site.hosts["a"].kill_guest(name)
    site.agents["a"].send_signal(signal.SIGCONT)
    site.berth.wait("db", "running")
    wait_until(lambda: boots(site.console("db")) == [1, 2])
    wait_until(lambda: boots(site.console("rebuilt")) == [1] and len(site.domains("a", active=False)) == 1)
    assert str(site.hosts["a"].pool_dir) in site.stack.run("host", "show", "a").stdout


def test_an_empty_redis_harms_nothing_and_foreign_guests_can_be_adopted(site):
    site = site(BERTH_HOST_TIMEOUT=6, BERTH_SWEEP_INTERVAL=0.5)
    site.run(guest("v"))
    with site.hosts["a"].connect() as connection:
        connection.defineXML(FOREIGN).create()
    domains, files = site.domains("a"), set(site.hosts["a"].pool_dir.iterdir())
    site.stack.raw.flushall()
    [host] = wait_until(lambda: [host for host in site.berth.hosts() if len(host.foreign_guests) == 2])
    assert host.used["memory_mib"] == 32 + 48

    assert site.stack.run("vm", "adopt", "legacy").stdout == "legacy is running on a\n"
    wait_until(lambda: not site.stack.raw.hexists("berth:1:vm:default/legacy", "adopting"))
    assert (site.domains("a"), set(site.hosts["a"].pool_dir.iterdir())) == (domains, files)
    site.berth.stop("legacy", force=True)
    site.berth.wait("legacy", "stopped")
    site.berth.start("legacy")
    site.berth.wait("legacy", "running")
    assert site.domains("a").keys() == domains.keys()


def test_names_and_user_data_with_xml_shell_and_path_characters_stay_text(site, tmp_path):
    site = site()
    name = "<x a='1'>&amp; $(touch pwned) ..\\..`id`\""
    site.berth.apply({"images": [asdict(site.images["ticker"]) | {"name": f"../../{name}"}]})
    site.run(
        guest(
            name,
            f"../../{name}",
            user_data=f"#cloud-config\n# </domain> ]]> {name}",
            ssh_keys=[f"ssh-ed25519 AAAA {name}"],
        )
    )
    assert boots(site.console(name)) == [1]
    assert not [path for path in site.hosts["a"].home.parent.rglob("*") if set(path.name) & set("<$`")]
    assert site.berth.host("a").foreign_guests == []


def test_an_agent_needs_only_its_uri_and_may_not_share_a_pool_unannounced(up):
    with libvirt_hosts(2) as (a, b), ExitStack() as cleanup:
        site = Site(up(), [a, b], cleanup)
        site.agent_command = lambda name: [BERTH, "agent", "--name", name, "--uri", a.uri]
        site.start_agent("a")
        site.run(guest("v"))
        with a.connect() as connection:
            folder = fromstring(connection.storagePoolLookupByName("berth").XMLDesc()).findtext("target/path")
        second = ["agent", "--name", "b", "--uri", b.uri, "--pool-path"]
        assert "--pool-path" in site.stack.run(*second, "/proc/nowhere", status=1).stderr
        assert "'a' has the same storage pool" in site.stack.run(*second, folder, status=1).stderr
