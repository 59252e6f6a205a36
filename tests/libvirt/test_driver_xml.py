"""What takes KVM, bridges or a system daemon, checked as XML against libvirt's own schema."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock
from xml.etree.ElementTree import fromstring

import pytest

from scheduler.drivers.libvirt.settings import LibvirtSettings
from scheduler.drivers.protocol import DriverError
from scheduler.models.errors import InvalidRequestError
from scheduler.models.guests import Marks, Order
from scheduler.models.validation import validate
from tests.libvirt_hosts import require_libvirt

require_libvirt()

import libvirt  # noqa: E402

from scheduler.drivers.libvirt.domain_xml import define  # noqa: E402
from scheduler.drivers.libvirt.elements import attribute, serialize  # noqa: E402
from scheduler.drivers.libvirt.machine import Machine, parse_capabilities  # noqa: E402
from scheduler.drivers.libvirt.migration import own_uri, relocate  # noqa: E402
from scheduler.drivers.libvirt.networks import Networks  # noqa: E402
from scheduler.drivers.libvirt.storage import Paths  # noqa: E402

pytestmark = pytest.mark.libvirt

ORDER = Order(Marks("test", "tenant/web", "token"), "ab" * 16, 2, 512, "cd", network="lan")
PATHS = Paths("/pool/disk", "/pool/seed", "/pool/log")
NETWORKS = {
    "default": "<network><bridge name='virbr0'/></network>",
    "macvtap": "<network><forward mode='bridge'><interface dev='eth0'/></forward></network>",
}


def checked(interface=None, machine=None, cpu_model=None):
    domain = define(ORDER, machine or Machine("x86_64", kvm=True), cpu_model, PATHS, interface)
    # This is libvirt's in-process mock.
    with libvirt.open("test:///default") as connection:
        connection.defineXMLFlags(serialize(domain), libvirt.VIR_DOMAIN_DEFINE_VALIDATE).undefine()
    return domain


@pytest.fixture
def networks(tmp_path):
    (tmp_path / "ovs0").mkdir()
    for bridge, filtering in [("br0", "0"), ("trunk0", "1")]:
        (tmp_path / bridge / "bridge").mkdir(parents=True)
        (tmp_path / bridge / "bridge" / "vlan_filtering").write_text(f"{filtering}\n")

    def on_host(*entries, version=9_000_000, active=tuple(NETWORKS), **settings):
        daemon = Mock()
        daemon.listNetworks.return_value = list(active)
        daemon.getLibVersion.return_value = version
        daemon.networkLookupByName = lambda name: Mock(XMLDesc=lambda: NETWORKS[name])
        return Networks(daemon, LibvirtSettings(networks=entries, **settings), tmp_path)

    return on_host


@pytest.mark.parametrize(
    ("target", "version", "vlan", "port", "filtered"),
    [
        ("network:default", 9_000_000, None, None, True),
        ("network:macvtap", 9_000_000, None, None, False),
        ("bridge:br0", 9_000_000, None, None, True),
        ("bridge:ovs0:42", 9_000_000, "42", "openvswitch", False),
        ("bridge:trunk0:42", 11_000_000, "42", None, True),
    ],
)
def test_interface_is_tagged_and_filtered_where_that_works(networks, target, version, vlan, port, filtered):
    interface = networks(f"lan={target}", version=version).interface(ORDER)
    checked(interface)
    assert attribute(interface, "mac", "address") == ORDER.mac
    assert (attribute(interface, "vlan/tag", "id"), attribute(interface, "virtualport", "type")) == (vlan, port)
    assert attribute(interface, "filterref", "filter") == ("clean-traffic" if filtered else None)


@pytest.mark.parametrize(
    ("target", "host"),
    [
        ("bridge:trunk0:42", {"version": 10_010_000}),
        ("bridge:br0:42", {"version": 11_000_000}),
        ("bridge:ovs0:42", {"uri": "qemu:///session"}),
        ("bridge:missing0", {}),
        ("network:stopped", {}),
    ],
)
def test_network_that_cannot_work_is_neither_offered_nor_used(networks, target, host):
    on_host = networks(f"lan={target}", **host)
    assert on_host.offered() == tuple(NETWORKS)
    with pytest.raises(DriverError):
        on_host.interface(ORDER)


def test_order_without_a_network_gets_the_best_default(networks):
    order = replace(ORDER, network=None)
    assert attribute(networks().interface(order), "source", "network") == "default"
    assert networks(active=(), uri="qemu:///session").interface(order).get("type") == "user"
    assert networks(active=()).interface(order) is None


def test_migrated_guest_joins_what_the_destination_calls_its_network(networks):
    here, there = (networks(f"lan={target}").interface(ORDER) for target in ("network:default", "bridge:ovs0:7"))
    ticket = {"disk": "/d", "seed": "/s", "log": "/l", "interface": serialize(there)}
    moved = relocate(checked(here), ORDER.marks, ticket).find("devices/interface")
    assert moved.get("type") == "bridge"
    assert sorted(map(serialize, moved)) == sorted(map(serialize, fromstring(ticket["interface"])))


@pytest.mark.parametrize(("kind", "mode"), [("kvm", "host-model"), ("qemu", "custom")])
def test_kvm_is_used_where_it_exists(kind, mode):
    machine = parse_capabilities(
        "<capabilities><host><cpu><arch>x86_64</arch></cpu></host>"
        f"<guest><arch name='x86_64'><domain type='qemu'/><domain type='{kind}'/></arch></guest></capabilities>"
    )
    domain = checked(machine=machine)
    assert (domain.get("type"), attribute(domain, "cpu", "mode")) == (kind, mode)
    assert checked(machine=machine, cpu_model="Haswell").findtext("cpu/model") == "Haswell"


@pytest.mark.parametrize(
    ("uri", "expected"),
    [("qemu:///system", "qemu+tls://h1/system"), ("qemu:///session", None), ("qemu+ssh://h2/system",) * 2],
)
def test_default_migration_uri(uri, expected):
    assert own_uri(Mock(getHostname=lambda: "h1"), LibvirtSettings(uri=uri)) == expected


@pytest.mark.parametrize(
    "given",
    [
        {"uri": "xen:///system"},
        {"networks": ["lan"]},
        {"networks": ["lan=bridge:../x"]},
        {"networks": ["lan=bridge:br0:4095"]},
        {"networks": ["lan=bridge:br0", "lan=bridge:br1"]},
        {"migration_uri": "qemu:///system"},
        {"migration_uri": "qemu+ext://h/system"},
        {"migration_uri": "qemu+ssh://-x/system"},
        {"migration_uri": "qemu+ssh://h/system?command=x"},
        {"migration_address": "h:1"},
    ],
)
def test_bad_settings_are_refused(given):
    with pytest.raises(InvalidRequestError, match=next(iter(given))):
        validate(LibvirtSettings, given)


def test_settings_do_not_need_libvirt():
    code = "import sys, scheduler.drivers.libvirt.settings; sys.exit('libvirt' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)
