"""The libvirt driver, against real daemons and real guests."""

import hashlib
import io
import json
import os
import pickle
import secrets
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import fromstring

import pytest
import yaml

from scheduler.drivers.protocol import DriverError, DriverUnreachableError
from scheduler.models.guests import GuestState, Image, Marks, Order
from tests.libvirt_hosts import (
    boots,
    disk_image,
    downloads,
    libvirt_hosts,
    require_libvirt,
    serve_bytes,
    serve_image,
    ticks,
    wait_for,
)

require_libvirt()

import libvirt  # noqa: E402
import pycdlib  # noqa: E402

from scheduler.drivers.libvirt.driver import LibvirtDriver  # noqa: E402

pytestmark = pytest.mark.libvirt


class Site:
    """A host and its driver."""

    def __init__(self, host, **settings):
        self.host = host
        self.driver = LibvirtDriver(host.settings.model_copy(update=settings), host.state_dir)

    def guest(self, order):
        mine = (guest for guest in self.driver.guests() if guest.marks and guest.marks.vm_id == order.marks.vm_id)
        return next(mine, None)

    def reach(self, order, state):
        return wait_for(lambda: (guest := self.guest(order)) and guest.state is state and guest)

    def console(self, order):
        return self.driver.console(self.guest(order), 100_000)

    def start(self, order, expected_boots=(1,)):
        self.driver.prepare(order)
        self.driver.boot(order)
        wait_for(lambda: boots(self.console(order)) == list(expected_boots))
        return self.guest(order)

    def assert_ticking(self, order):
        before = ticks(self.console(order))
        wait_for(lambda: ticks(self.console(order)) > before)

    def definition(self, guest, flags=0):
        with self.host.connect() as connection:
            return fromstring(connection.lookupByName(guest.name).XMLDesc(flags))

    def limit_migration(self, guest, mib_per_s):
        with self.host.connect() as connection:
            connection.lookupByName(guest.name).migrateSetMaxSpeed(mib_per_s)

    def files(self, text):
        return sorted(self.host.pool_dir.glob(f"**/*{text}*"))

    def disk(self, order):
        command = ["qemu-img", "info", "-U", "--output=json", self.driver.disk_location(order.disk_id)]
        return json.loads(subprocess.check_output(command))

    def close(self):
        for guest in self.driver.guests():
            self.driver.remove(guest)
        self.driver.close()


def new_order(name=None, kind="ticker", **fields):
    marks = Marks("test", f"tenant/{name or secrets.token_hex(4)}", secrets.token_hex(8))
    fields = {"image": serve_image(kind), "disk_mib": 8} | fields
    return Order(marks, secrets.token_hex(16), 1, 32, secrets.token_hex(8), **fields)


def placed_again(order, **fields):
    return replace(order, marks=replace(order.marks, token=secrets.token_hex(8)), disk_exists=True, **fields)


def unique_image():
    return serve_bytes(disk_image()[:-16] + secrets.token_bytes(16))


@pytest.fixture(scope="module")
def hosts():
    with libvirt_hosts(2) as started:
        yield started


@contextmanager
def sites_on(hosts, **settings):
    with closing(Site(hosts[0], **settings)) as first, closing(Site(hosts[1], **settings)) as second:
        yield first, second


@pytest.fixture
def local(hosts):
    with sites_on(hosts) as sites:
        yield sites


@pytest.fixture(scope="module")
def sharing_hosts():
    with libvirt_hosts(2, shared=True) as started:
        yield started


@pytest.fixture
def shared(sharing_hosts):
    with sites_on(sharing_hosts) as sites:
        yield sites


@pytest.fixture
def site(local):
    return local[0]


def test_facts_are_stable_and_name_no_pool_when_it_is_local(site):
    facts = site.driver.facts()
    assert facts.cpu >= 1 and facts.memory_mib > 100 and facts.disk_mib > 100
    assert (facts.arch, facts.shared_pool, facts.receives) == ("x86_64", None, True)
    site.driver.prepare(new_order(image=unique_image()))
    assert site.driver.facts() == facts


def test_only_hosts_on_the_same_storage_give_it_the_same_name(shared, hosts):
    with ThreadPoolExecutor() as threads:
        names = set(threads.map(lambda site: site.driver.facts().shared_pool, shared))
    assert len(names) == 1 and None not in names
    with closing(Site(hosts[0], shared=True)) as other:
        assert other.driver.facts().shared_pool not in {None, *names}


def test_default_pool_is_created_and_a_named_one_must_exist():
    with libvirt_hosts(1) as (host,):
        with closing(Site(host, pool_path=None)) as site:
            order = new_order()
            site.driver.prepare(order)
            assert Path(site.driver.disk_location(order.disk_id)).parent == host.home / "libvirt" / "berth"
        with pytest.raises(DriverError, match="no storage pool 'other'"):
            Site(host, pool="other", pool_path=None).driver.facts()
        with pytest.raises(DriverError, match="is at"):
            Site(host).driver.facts()


def test_life_of_a_guest(site):
    changed, order = threading.Event(), new_order(image=serve_image("ticker", "qcow2"))
    site.driver.watch(changed.set)
    guest = site.start(order)
    assert changed.wait(5)
    assert (guest.state, guest.cpu, guest.memory_mib, guest.marks) == (GuestState.RUNNING, 1, 32, order.marks)
    definition = site.definition(guest)
    assert definition.find("devices/interface/mac").get("address") == order.mac
    vnc = definition.find("devices/graphics")
    assert (vnc.get("listen"), int(vnc.get("port"))) == ("127.0.0.1", guest.vnc_port)
    assert (site.disk(order)["virtual-size"], site.disk(order)["backing-filename-format"]) == (8 * 2**20, "qcow2")
    assert all(stat.S_IMODE(file.stat().st_mode) == 0o600 for file in site.files(order.disk_id))
    assert len(site.driver.console(guest, 3)) == 3

    site.driver.prepare(replace(order, disk_mib=16))
    site.driver.boot(order)
    with pytest.raises(DriverError, match="still runs"):
        site.driver.boot(placed_again(order))
    with pytest.raises(DriverError, match="in use"):
        site.driver.destroy_disk(order.disk_id)
    site.driver.reboot(guest, force=True)
    wait_for(lambda: boots(site.console(order)) == [1, 2])
    for force in (True, True, False):
        site.driver.stop(guest, force=force)
    assert site.guest(order).state is GuestState.OFF

    larger = placed_again(order, cpu=2, memory_mib=48, disk_mib=16)
    newer = site.start(larger, [1, 2, 3])
    assert (newer.cpu, newer.memory_mib, site.disk(order)["virtual-size"]) == (2, 48, 16 * 2**20)
    site.driver.remove(guest)
    assert site.guest(order) == newer

    for _ in range(2):
        site.driver.remove(newer)
    assert site.guest(order) is None and site.driver.disk_location(order.disk_id)
    for _ in range(2):
        site.driver.destroy_disk(order.disk_id)
    assert site.files(order.disk_id) == [] and site.driver.disk_location(order.disk_id) is None
    with pytest.raises(DriverError, match="is missing"):
        site.driver.prepare(larger)


def test_guest_that_obeys_reboots_and_shuts_down_when_asked(site):
    order = new_order(kind="obedient")
    guest = site.start(order)
    site.assert_ticking(order)
    site.driver.reboot(guest, force=False)
    wait_for(lambda: boots(site.console(order)) == [1, 2])
    site.assert_ticking(order)
    site.driver.stop(guest, force=False)
    site.reach(order, GuestState.SHUT_DOWN)


def test_endings_are_told_apart_and_outlast_a_restart_of_libvirt(site):
    steady, killed, halted, panicked = (new_order(kind=kind) for kind in ("ticker", "ticker", "poweroff", "panic"))
    for order in (halted, panicked, steady):
        site.driver.boot(order)
    site.host.kill_guest(site.start(killed).name)
    expected = [(killed, GuestState.CRASHED), (halted, GuestState.SHUT_DOWN), (panicked, GuestState.CRASHED)]
    for order, state in expected:
        site.reach(order, state)

    changed = threading.Event()
    site.driver.watch(changed.set)
    site.host.stop_daemon()
    for call in (site.driver.guests, site.driver.facts):
        with pytest.raises(DriverUnreachableError):
            call()
    site.host.start_daemon()
    restarted = Site(site.host)
    for order, state in expected:
        assert site.guest(order).state is restarted.guest(order).state is state
    restarted.driver.close()
    site.assert_ticking(steady)
    assert boots(site.console(steady)) == [1]
    changed.clear()
    site.host.kill_guest(site.guest(steady).name)
    assert changed.wait(5)


def test_markup_in_names_and_user_data_stays_text(site):
    text = "</name>&amp;\"'$(id) `id`; ..\\ é: {x}"
    image = replace(serve_image(), name=f"../{text}")
    order = new_order(text, image=image, user_data=f"#!/bin/sh\n{text}\n", ssh_keys=(f"ssh-ed25519 AAAA {text}",))
    guest = site.start(order)
    assert guest.marks == order.marks
    assert guest.name == f"berth-name-amp-id-id-e-x-{order.uid[-12:]}"
    iso, files = pycdlib.PyCdlib(), {"user-data": io.BytesIO(), "meta-data": io.BytesIO()}
    iso.open(site.definition(guest).find("devices/disk[readonly]/source").get("file"))
    for name, content in files.items():
        iso.get_file_from_iso_fp(content, rr_path=f"/{name}")
    assert iso.pvd.volume_identifier.strip() == b"cidata"
    iso.close()
    assert files["user-data"].getvalue().decode() == order.user_data
    assert yaml.safe_load(files["meta-data"].getvalue()) == {
        "instance-id": f"berth-{order.uid}",
        "local-hostname": "name-amp-id-id-e-x",
        "public-keys": list(order.ssh_keys),
    }
    with pytest.raises(DriverError, match="hex"):
        site.driver.destroy_disk("../x")


def test_disk_is_blank_or_absent_without_an_image_and_never_smaller_than_one(site):
    blank, diskless, as_image = new_order(image=None), new_order(image=None, disk_mib=None), new_order(disk_mib=None)
    for order in (blank, diskless):
        site.driver.boot(order)
        assert site.guest(order).state is GuestState.RUNNING
    assert "backing-filename" not in site.disk(blank)
    assert site.driver.disk_location(diskless.disk_id) is None
    site.driver.prepare(as_image)
    assert site.disk(as_image)["virtual-size"] == 2**20
    with pytest.raises(DriverError, match="needs a disk of 2 MiB"):
        site.driver.prepare(new_order(image=serve_bytes(disk_image() + b"\0"), disk_mib=1))


def test_guest_that_will_not_start_gives_the_reason(site):
    with pytest.raises(DriverError, match="no network 'nowhere'"):
        site.driver.boot(new_order(network="nowhere"))
    order = new_order()
    with closing(Site(site.host, cpu_model="no-such-cpu")) as misconfigured:
        with pytest.raises(DriverError, match="no-such-cpu"):
            misconfigured.driver.boot(order)
        assert all(guest.state is GuestState.OFF for guest in misconfigured.driver.guests())


def test_image_is_fetched_once_by_many_threads(site):
    image = unique_image()
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(site.driver.prepare, [new_order(image=image) for _ in range(6)]))
    Site(site.host).driver.prepare(new_order(image=image))
    assert downloads(image) == 1


def test_hosts_that_fetch_into_one_pool_at_once_both_get_a_whole_image(shared):
    image = unique_image()
    unfinished = shared[0].host.pool_dir / f"berth-image-{image.checksum[7:]}.00000000.1048576.raw"
    unfinished.write_bytes(b"half")
    os.utime(unfinished, (0, 0))
    orders = [new_order(image=image) for _ in shared]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda site, order: site.driver.prepare(order), shared, orders))
    for site, order in zip(shared, orders, strict=True):
        backing = site.host.pool_dir / site.disk(order)["backing-filename"]
        assert hashlib.sha256(backing.read_bytes()).hexdigest() == image.checksum[7:]
    assert not unfinished.exists()


def test_image_may_be_a_file_with_a_sha512(site, tmp_path):
    path = tmp_path / "an image"
    path.write_bytes(content := disk_image() + secrets.token_bytes(512))
    order = new_order(image=Image("file", path.as_uri(), f"sha512:{hashlib.sha512(content).hexdigest()}"))
    site.driver.prepare(order)
    assert site.disk(order)["backing-filename-format"] == "raw"


def test_bad_images_are_refused_and_leave_nothing(site, tmp_path):
    def qcow2(*options):
        subprocess.run(["qemu-img", "create", "-qf", "qcow2", *options, "made", "1M"], cwd=tmp_path, check=True)
        return serve_bytes((tmp_path / "made").read_bytes())

    (tmp_path / "other").write_bytes(bytes(2**20))
    good = unique_image()
    for image, problem in [
        (replace(good, checksum="sha256:" + "0" * 64), "its checksum is"),
        (replace(good, checksum="md5:../x"), "checksum must be"),
        (replace(good, url=good.url + "x"), "404"),
        (replace(good, url="data:,x"), "must start with"),
        (replace(good, url=tmp_path.as_uri()), "not a file"),
        (qcow2("-b", "other", "-F", "raw"), "backing file"),
        (qcow2("-o", "data_file=other"), "external data file"),
        (serve_bytes(b"\xfd7zXZ\0" + bytes(100)), "xz"),
        (serve_bytes(b""), "too short"),
    ]:
        order = new_order(image=image)
        with pytest.raises(DriverError, match=problem):
            site.driver.prepare(order)
        assert site.files(order.disk_id) == site.files(good.checksum[7:]) == site.files(image.checksum[-30:]) == []


@pytest.mark.parametrize("transient", [True, False])
def test_adopted_guest_keeps_running_and_keeps_its_definition(site, transient):
    name = secrets.token_hex(4)
    disk = site.host.home / f"{name}.img"
    disk.write_bytes(disk_image())
    disk.chmod(0o666)
    xml = f"""<domain type='qemu'><name>{name}</name><memory unit='MiB'>32</memory><vcpu>1</vcpu>
        <metadata><o:note xmlns:o='urn:other'>theirs</o:note></metadata>
        <os><type arch='x86_64'>hvm</type></os><cpu><topology sockets='1' cores='1' threads='1'/></cpu><devices>
        <disk type='file'><driver type='raw'/><source file='{disk}'/><target dev='vda'/></disk>
        <serial type='file'><source path='{disk}.log' append='on'/></serial></devices></domain>"""
    order = new_order(adopted=True, image=None)
    with site.host.connect() as connection:
        if transient:
            domain = connection.createXML(xml)
        else:
            domain = connection.defineXML(xml)
            domain.setAutostart(True)
            domain.create()
        (stranger,) = site.driver.guests()
        assert (stranger.name, stranger.marks, stranger.memory_mib) == (name, None, 32)
        for _ in range(2):
            site.driver.adopt(stranger, order.marks)
        assert domain.isPersistent() and not domain.autostart()
    wait_for(lambda: boots(site.console(order)) == [1])
    site.driver.stop(site.guest(order), force=True)
    larger = placed_again(order, cpu=2, memory_mib=48)
    guest = site.start(larger, [1, 2])
    assert (guest.name, guest.cpu, guest.memory_mib, guest.marks) == (name, 2, 48, larger.marks)
    assert site.definition(guest).findtext("metadata/{urn:other}note") == "theirs"
    with pytest.raises(DriverError, match="adopted"):
        site.driver.receive(order)
    site.driver.remove(guest)
    site.driver.destroy_disk(order.disk_id)
    assert disk.exists()


def move(source, destination, order, **changes):
    guest, there = source.guest(order), placed_again(order, **changes)
    ticket = destination.driver.receive(there)
    for _ in range(2):
        source.driver.migrate(guest, there, ticket)
    left, arrived = source.guest(order), destination.guest(order)
    assert (left.state, left.marks) == (GuestState.MIGRATED, order.marks)
    assert (arrived.state, arrived.marks) == (GuestState.RUNNING, there.marks)
    destination.assert_ticking(there)
    return there


def test_migration_on_shared_storage(shared):
    source, destination = shared
    source.start(order := new_order())
    there = move(source, destination, order)
    source.host.restart_daemon()
    assert source.guest(order).state is GuestState.MIGRATED
    files = source.files(order.disk_id)
    source.driver.remove(source.guest(order))
    assert source.files(order.disk_id) == files
    assert boots(destination.console(there)) == [1]
    destination.driver.stop(destination.guest(there), force=True)
    stored = destination.definition(destination.guest(there))
    assert destination.guest(there).marks == there.marks
    assert all(Path(disk.get("file")).parent == destination.host.pool_dir for disk in stored.iterfind(".//disk/source"))
    destination.start(there, [1, 2])
    with pytest.raises(DriverError, match="lock"):
        source.driver.boot(placed_again(order))


def test_migration_copies_a_local_disk_there_and_back(local):
    first, second = local
    first.start(order := new_order(image=unique_image()))
    there = move(first, second, order, disk_mib=16)
    assert boots(second.console(there)) == []
    second.driver.reboot(second.guest(there), force=True)
    wait_for(lambda: boots(second.console(there)) == [2])

    # The first host still has its stale disk and definition.
    back = move(second, first, there)
    second.driver.remove(second.guest(there))
    second.driver.destroy_disk(order.disk_id)
    first.driver.stop(first.guest(back), force=True)
    first.start(back, [1, 3])


def test_migration_copies_all_of_a_disk_whose_image_has_changed(local):
    source, destination = local
    source.start(order := new_order())
    there = move(source, destination, order, image=serve_bytes(b"\xff" * 2**20))
    disks = [site.driver.disk_location(order.disk_id) for site in local]
    destination.driver.stop(destination.guest(there), force=True)
    subprocess.run(["qemu-img", "compare", "-q", *disks], check=True)


def test_migration_is_refused_on_shared_storage_that_is_not_declared(sharing_hosts):
    with sites_on(sharing_hosts, shared=False) as (source, destination):
        guest = source.start(order := new_order())
        there = placed_again(order)
        ticket = destination.driver.receive(there)
        with pytest.raises(DriverError, match="declare it shared"):
            source.driver.migrate(guest, there, ticket)
        with pytest.raises(DriverError, match="only the options"):
            source.driver.migrate(guest, there, ticket | {"uri": ticket["uri"] + "&command=x"})
        source.assert_ticking(order)


def test_slow_migration_is_listed_promptly_and_can_be_cancelled(shared):
    source, destination = shared
    guest = source.start(order := new_order())
    there = placed_again(order)
    source.limit_migration(guest, 1)
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(source.driver.migrate, guest, there, destination.driver.receive(there))
        destination.reach(there, GuestState.ARRIVING)
        # A destination that stops reading holds the migration up.
        receiver = wait_for(lambda: is_waiting_for_memory(destination, guest) and destination.host.guest_process)
        receiver(guest.name).suspend()
        began = time.monotonic()
        leaving = source.guest(order)
        assert (leaving.state, destination.guest(there).state) == (GuestState.LEAVING, GuestState.ARRIVING)
        assert 0 <= leaving.progress < 100 and time.monotonic() - began < 2
        source.driver.cancel_migration(leaving)
        receiver(guest.name).resume()
        with pytest.raises(DriverError):
            sending.result()
    source.reach(order, GuestState.RUNNING)
    wait_for(lambda: destination.guest(there) is None)
    source.driver.cancel_migration(leaving)
    source.assert_ticking(order)


def is_waiting_for_memory(site, guest):
    with site.host.connect() as connection:
        state = connection.lookupByName(guest.name).state()
    return state == [libvirt.VIR_DOMAIN_PAUSED, libvirt.VIR_DOMAIN_PAUSED_MIGRATION]


MIGRATING_AGENT = """
import pickle, sys
from scheduler.drivers.libvirt.driver import LibvirtDriver
settings, state_dir, *arguments = pickle.load(sys.stdin.buffer)
LibvirtDriver(settings, state_dir).migrate(*arguments)
"""


def test_migration_outlives_the_process_that_began_it(local):
    source, destination = local
    guest = source.start(order := new_order())
    there = placed_again(order)
    ticket = destination.driver.receive(there)
    source.limit_migration(guest, 1)
    with subprocess.Popen([sys.executable, "-c", MIGRATING_AGENT], stdin=subprocess.PIPE) as agent:
        agent.stdin.write(pickle.dumps((source.host.settings, source.host.state_dir, guest, there, ticket)))
        agent.stdin.close()
        destination.reach(there, GuestState.ARRIVING)
        agent.kill()
    with closing(Site(source.host)) as successor:
        successor.reach(order, GuestState.LEAVING)
        successor.driver.migrate(guest, there, ticket)
        assert successor.guest(order).state is GuestState.MIGRATED
    assert destination.guest(there).state is GuestState.RUNNING
    destination.assert_ticking(there)
