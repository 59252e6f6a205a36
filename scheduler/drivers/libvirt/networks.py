"""The networks that a host offers, and a guest's interface on one of them."""

import logging
from pathlib import Path
from urllib.parse import urlsplit
from xml.etree.ElementTree import Element, fromstring

import libvirt

from scheduler.drivers.libvirt.connection import ignoring
from scheduler.drivers.libvirt.elements import element
from scheduler.drivers.libvirt.machine import is_session
from scheduler.drivers.libvirt.settings import Attachment, LibvirtSettings, parse_networks
from scheduler.drivers.protocol import DriverError
from scheduler.models.guests import Order

log = logging.getLogger(__name__)

_FILTER = "clean-traffic"
_TAGS_LINUX_BRIDGES_SINCE = 11_000_000
# What a daemon answers when its driver for networks or filters is not installed, or not running.
_NO_DRIVER = (libvirt.VIR_ERR_NO_SUPPORT, libvirt.VIR_ERR_NO_CONNECT, libvirt.VIR_ERR_SYSTEM_ERROR)


class Networks:
    def __init__(
        self, connection: libvirt.virConnect, settings: LibvirtSettings, devices_dir: Path = Path("/sys/class/net")
    ) -> None:
        self._connection, self._devices_dir = connection, devices_dir
        self._session, self._remote = is_session(settings.uri), bool(urlsplit(settings.uri).hostname)
        self._active: list[str] = []
        with ignoring(*_NO_DRIVER):
            self._active = connection.listNetworks()
        self._attachments = {name: Attachment(network=name) for name in self._active}
        self._attachments |= parse_networks(settings.networks)

    def offered(self) -> tuple[str, ...]:
        usable = []
        for name, attachment in sorted(self._attachments.items()):
            try:
                self._attach(attachment)
                usable.append(name)
            except DriverError as error:
                log.warning("network %r is not offered: %s", name, error.message)
        return tuple(usable)

    def interface(self, order: Order) -> Element | None:
        if attachment := self._attachments.get(order.network or "default"):
            interface = self._attach(attachment)
        elif order.network:
            raise DriverError(f"this host has no network {order.network!r}")
        elif self._session:
            interface = element("interface", type="user")
        else:
            return None
        interface.extend([element("mac", address=order.mac), element("model", type="virtio")])
        return interface

    def _attach(self, attachment: Attachment) -> Element:
        if attachment.bridge:
            return self._on_bridge(attachment.bridge, attachment.vlan)
        if attachment.network is None or attachment.network not in self._active:
            raise DriverError(f"libvirt network {attachment.network!r} is not active")
        network = fromstring(self._connection.networkLookupByName(attachment.network).XMLDesc())
        # Filters work on Linux bridges only: not on macvtap, passed-through cards or Open vSwitch.
        on_linux_bridge = network.find("bridge") is not None and network.find(".//virtualport") is None
        source = element("source", network=attachment.network)
        return element("interface", source, self._filter() if on_linux_bridge else None, type="network")

    def _on_bridge(self, bridge: str, vlan: int | None) -> Element:
        device = self._devices_dir / bridge
        if self._remote:
            # The bridge cannot be seen from here. A port of Open vSwitch is tagged, or else fails aloud.
            open_vswitch = vlan is not None
        elif device.exists():
            open_vswitch = not (device / "bridge").exists()
        else:
            raise DriverError(f"this host has no bridge {bridge!r}")
        if vlan and (self._session or not (open_vswitch or self._linux_bridge_tags(device))):
            raise DriverError(
                f"bridge {bridge!r} cannot tag VLAN {vlan}: that takes the system daemon, and either Open vSwitch or "
                "libvirt 11 with vlan_filtering on the bridge; or name a bridge that is on the VLAN already"
            )
        return element(
            "interface",
            element("source", bridge=bridge),
            element("vlan", element("tag", id=vlan)) if vlan else None,
            element("virtualport", type="openvswitch") if open_vswitch else self._filter(),
            type="bridge",
        )

    def _linux_bridge_tags(self, device: Path) -> bool:
        filtering = device / "bridge" / "vlan_filtering"
        recent: bool = self._connection.getLibVersion() >= _TAGS_LINUX_BRIDGES_SINCE
        return recent and filtering.exists() and filtering.read_text().strip() == "1"

    def _filter(self) -> Element | None:
        if not self._session:
            with ignoring(libvirt.VIR_ERR_NO_NWFILTER, *_NO_DRIVER):
                self._connection.nwfilterLookupByName(_FILTER)
                return element("filterref", filter=_FILTER)
        return None
