"""A Redis that is unsafe, hides its settings, or is full; and `berth doctor`."""

import json
import os
import signal
import subprocess

import pytest

from scheduler import Client
from scheduler.models.errors import FullError
from tests.support import BERTH, RedisServer, clean_environment, free_port, host, send, vm, wait_until


@pytest.fixture
def server(redis_program, tmp_path):
    made = RedisServer(redis_program, tmp_path)
    yield made
    made.stop()


def start(server, tmp_path, *words):
    environment = clean_environment(
        BERTH_REDIS_URL=server.url, BERTH_DATA_DIR=tmp_path, BERTH_FLOWER_PORT=free_port(), BERTH_WEB_PORT=free_port()
    )
    return subprocess.run([BERTH, *words], env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("setting", "value", "words", "message"),
    [
        ("maxmemory-policy", "allkeys-lru", ["up"], "evicts keys"),
        ("appendonly", "no", ["up"], "BERTH_ALLOW_DATA_LOSS"),
        ("maxmemory-policy", "volatile-ttl", ["run", "worker"], "evicts keys"),
    ],
)
def test_berth_does_not_start_on_a_server_that_would_lose_vms(server, tmp_path, setting, value, words, message):
    server.raw.config_set(setting, value)
    done = start(server, tmp_path, *words)
    assert (done.returncode, message in done.stderr, "ready" in done.stdout) == (1, True, False)


def test_it_starts_if_loss_is_meant_and_says_what_a_server_hides(server, up):
    server.raw.config_set("appendonly", "no")
    assert Client(server.url)._store.server.require_safe(loss_is_meant=True) == []
    server.raw.execute_command("ACL", "SETUSER", "default", "-config", "-info")
    stack = up(BERTH_REDIS_URL=server.url, BERTH_SWEEP_INTERVAL="0.2")
    assert "could not check maxmemory-policy, appendonly, appendfsync" in stack.log.read_text()
    wait_until(lambda: stack.berth.status().last_sweep_age_s is not None)


def test_when_memory_is_full_requests_are_refused_and_deletes_free_it(up):
    stack = up(BERTH_SWEEP_INTERVAL="0.2")
    berth, template = stack.berth, {"cpu": 1, "memory": "1GiB", "user_data": 60_000 * "x"}
    berth.add_hosts(
        [host("h1", 10_000, 10_000), host("east", 999, 999, driver={"type": "simulated", "flavors": "1x1"})]
    )
    berth.add_groups([{"name": "web", "count": 100, "sites": ["east"], "vm": template}])
    berth.schedule(vm("kept"))
    berth.wait_for_group("web", timeout=60)
    operator = stack.http()
    stack.raw.config_set("maxmemory", stack.raw.info("memory")["used_memory"] - 2**20)
    with pytest.raises(FullError, match="out of memory"):
        berth.schedule_many([vm(f"v{n}") for n in range(10)])
    assert operator.post("/v1/vms", json=vm("v")).status_code == 507
    assert "memory is nearly full" in stack.run("doctor", status=1).stdout
    assert berth.check().vms == 101
    berth.delete("kept")
    # This takes a worker, even one that has to start first.
    stack.signal("io")
    assert berth.delete_group("web", timeout=60) == []
    assert berth.schedule(vm("after")).state == "scheduled"


def test_while_memory_stays_full_berth_starts_and_no_worker_dies(server, up):
    server.raw.config_set("maxmemory", 1)
    stack = up(BERTH_REDIS_URL=server.url, BERTH_SWEEP_INTERVAL="0.2", BERTH_WORKERS=1)
    stack.signal("worker-1", signal.SIGSTOP)
    with stack.producer() as app:
        server.raw.config_set("maxmemory", 0)
        refused = send(app, "schedule_vm", **vm("a"))
        server.raw.config_set("maxmemory", 1)
        stack.signal("worker-1", signal.SIGCONT)
        with pytest.raises(FullError):
            refused.get(30)
    # Left unacknowledged, it would be carried out once there is room, though its sender was told that it failed.
    wait_until(lambda: not server.raw.exists("berth.unacked"))
    assert [finding.subject for finding in stack.berth.doctor() if finding.subject != "server"] == []
    assert not any(word in stack.log.read_text() for word in ("restarting", "Traceback"))


def test_a_task_is_not_acknowledged_until_its_result_is_stored(server, up):
    stack = up(BERTH_REDIS_URL=server.url, BERTH_WORKERS=1)
    server.raw.execute_command("ACL", "SETUSER", "default", "resetkeys", "~*berth*", "~_kombu*", "%R~celery-task-*")
    with stack.producer() as app:
        sent = send(app, "schedule_vm", **vm("a"))
        wait_until(lambda: any(entry["object"].startswith("celery-task") for entry in server.raw.acl_log()))
        # This gives up on the result, and closes the channel while Redis would take the acknowledgement.
        stack.signal("worker-1", signal.SIGQUIT)
        server.raw.execute_command("ACL", "SETUSER", "default", "allkeys")
        wait_until(lambda: server.raw.exists(f"celery-task-meta-{sent.id}"), 60)


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "stack-0"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", folder], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("mounting a small disk needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_when_the_disk_is_full_requests_are_refused_and_nothing_is_lost(small_disk, up):
    stack = up()
    berth = stack.berth
    berth.apply({"hosts": [host("h1")], "vms": [vm("kept"), vm("doomed")]})
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(50 * 2**20))
    wait_until(lambda: any("disk is full" in finding.problem for finding in berth.doctor()))
    with pytest.raises(FullError, match="out of disk space"):
        berth.schedule(vm("new"))
    with stack.producer() as producer, pytest.raises(Exception, match="out of disk space"):
        send(producer, "schedule_vm", **vm("new")).get(30)
    berth.delete("doomed")
    (small_disk / "filler").unlink()
    wait_until(lambda: not stack.raw.exists("berth:1:disk_full"))
    berth.schedule(vm("new"))
    assert [found.name for found in berth.vms()] == ["kept", "new"]


def test_doctor_is_content_with_a_sound_stack_and_names_each_fault(stack):
    wait_until(lambda: not stack.berth.doctor())
    assert stack.run("doctor").stdout.startswith("ok")
    stack.berth.add_hosts([host("kvm", driver={"type": "libvirt"})])
    with stack.producer() as producer:
        producer.send_task("berth.schedule_vm", kwargs=vm("astray"))
        producer.send_task("shop.checkout", queue="shop")
    try:
        findings = json.loads(stack.run("doctor", "--json", status=1).stdout)
    finally:
        stack.raw.delete("celery", "shop")
    assert [finding["subject"] for finding in findings] == ["producers", "agents"]
    assert ("'celery'" in findings[0]["problem"], 'queue="berth"' in findings[0]["advice"]) == (True, True)


def test_doctor_is_content_as_soon_as_the_stack_is_ready(up):
    assert up(BERTH_SWEEP_INTERVAL=60, BERTH_HOST_TIMEOUT="1h").berth.doctor() == []


def test_doctor_notices_missing_workers_and_a_missing_server(server, tmp_path):
    text = start(server, tmp_path, "doctor").stdout
    assert all(f"`berth run {service}`" in text for service in ("worker", "placer", "maintenance", "io", "beat"))
    server.stop()
    assert "cannot reach Redis" in start(server, tmp_path, "doctor").stdout


def test_backup_and_restore_with_both_stacks_running(stack, up):
    stack.berth.apply({"hosts": [host("h1")], "vms": [vm("a"), vm("waiting", 16)]})
    file, other = stack.folder / "fleet.backup", up()
    stack.run("backup", file)
    assert "holds a fleet" in stack.run("restore", file, status=1).stderr
    assert other.run("restore", file).stdout == "1 host and 2 VMs are restored\n"
    assert list(other.berth.vms()) == list(stack.berth.vms())
    other.berth.add_hosts([host("h2", 16)])
    other.berth.wait("waiting")
    other.raw.hset("berth:1:host:h1", "used:cpu", 7)
    assert "repaired: host:h1 counts 7" in other.run("check", "--repair").stdout
