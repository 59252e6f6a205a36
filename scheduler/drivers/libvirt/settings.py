"""How one host uses libvirt."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qs, urlsplit

from pydantic import AfterValidator

from scheduler.models.fields import Flag, Name, Text, parse_text
from scheduler.models.units import shown
from scheduler.models.validation import Strict

DEFAULT_POOL = "berth"

_NETWORK = re.compile(
    r"(?P<name>[^=]+)=(?:network:(?P<network>[^/]+)|bridge:(?P<bridge>\w[\w.-]{0,14})(?::(?P<vlan>\d{1,4}))?)", re.ASCII
)
_PEER_SCHEMES = {"qemu", *(f"qemu+{transport}" for transport in ("tls", "tcp", "ssh", "libssh", "libssh2", "unix"))}
_PEER_OPTIONS = {"socket", "mode", "proxy", "pkipath", "keyfile", "known_hosts", "sshauth", "no_tty", "no_verify"}


@dataclass(frozen=True, slots=True)
class Attachment:
    """What a network's name stands for on one host: a libvirt network, or a bridge."""

    network: str | None = None
    bridge: str | None = None
    vlan: int | None = None


def parse_networks(entries: tuple[str, ...]) -> dict[str, Attachment]:
    attachments = {}
    for entry in entries:
        if not (parts := _NETWORK.fullmatch(entry)):
            raise ValueError(f"{shown(entry)} must be NAME=network:LIBVIRT_NETWORK or NAME=bridge:BRIDGE[:VLAN]")
        name, vlan = parse_text(parts["name"]), int(parts["vlan"]) if parts["vlan"] else None
        if vlan is not None and not 1 <= vlan <= 4094:
            raise ValueError(f"{shown(entry)}: a VLAN must be from 1 to 4094")
        if name in attachments:
            raise ValueError(f"{shown(name)} is given twice")
        attachments[name] = Attachment(parts["network"], parts["bridge"], vlan)
    return attachments


def names_socket(uri: str) -> bool:
    parts = urlsplit(uri)
    return not parts.hostname and "socket" in parse_qs(parts.query)


def check_peer_uri(uri: str) -> str:
    """A URI can name a command for libvirt to run, and this one reaches other hosts through the store."""
    parts = urlsplit(uri)
    if parts.scheme not in _PEER_SCHEMES or not (parts.hostname or names_socket(uri)):
        raise ValueError("must name a host or a socket, as in qemu+tls://HOST/system or qemu+ssh://HOST/system")
    if not re.fullmatch(r"(\w[\w.-]*@)?[\w\[][\w.:\[\]-]*|", parts.netloc):
        raise ValueError("must have a plain user and host, and no password")
    if ";" in parts.query or not parse_qs(parts.query, keep_blank_values=True).keys() <= _PEER_OPTIONS:
        raise ValueError(f"may have only the options {', '.join(sorted(_PEER_OPTIONS))}")
    return uri


def _check_uri(uri: str) -> str:
    if urlsplit(uri).scheme.partition("+")[0] != "qemu":
        raise ValueError("must be a QEMU URI, such as qemu:///system")
    return uri


def _check_networks(entries: tuple[str, ...]) -> tuple[str, ...]:
    parse_networks(entries)
    return entries


def _check_address(address: str) -> str:
    if not re.fullmatch(r"[\w:][\w.:-]*", address, re.ASCII) or address.count(":") == 1:
        raise ValueError(f"must be an IP address or a host name, with no port, not {shown(address)}")
    return address


class LibvirtSettings(Strict):
    uri: Annotated[str, AfterValidator(_check_uri)] = "qemu:///system"
    # The storage pool for disks and images. Only the default one is created without a `pool_path`.
    pool: Name = DEFAULT_POOL
    pool_path: Annotated[Path, AfterValidator(Path.absolute)] | None = None
    # Whether other hosts see the pool too. None: only if it is a netfs pool.
    shared: Flag | None = None
    # Where other hosts reach this host's libvirt, and where their QEMU sends a guest's memory and disk.
    migration_uri: Annotated[str, AfterValidator(check_peer_uri)] | None = None
    migration_address: Annotated[str, AfterValidator(_check_address)] | None = None
    networks: Annotated[tuple[str, ...], AfterValidator(_check_networks)] = ()
    # A QEMU model, "host-model" or "host-passthrough". None: host-model with KVM, else QEMU's baseline.
    cpu_model: Text | None = None
