"""What the hypervisor can do."""

from dataclasses import dataclass
from urllib.parse import urlsplit
from xml.etree.ElementTree import fromstring

import libvirt

from scheduler.drivers.protocol import DriverError


@dataclass(frozen=True, slots=True)
class Machine:
    arch: str
    kvm: bool


def is_session(uri: str) -> bool:
    """Whether the daemon is an unprivileged one."""
    return urlsplit(uri).path == "/session"


def parse_capabilities(xml: str) -> Machine:
    capabilities = fromstring(xml)
    arch = capabilities.findtext("host/cpu/arch", "")
    kinds = {domain.get("type") for domain in capabilities.iterfind(f"guest/arch[@name='{arch}']/domain")}
    if not kinds:
        raise DriverError(f"libvirt finds no QEMU for {arch}; install it")
    return Machine(arch, kvm="kvm" in kinds)


def inspect_machine(connection: libvirt.virConnect) -> Machine:
    return parse_capabilities(connection.getCapabilities())
