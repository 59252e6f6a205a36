"""Names on the host. None takes more from a user's text than its letters and digits."""

import re
import unicodedata
from uuid import UUID

from scheduler.drivers.protocol import DriverError
from scheduler.models.guests import Order


def _slug(order: Order, most: int) -> str:
    plain = unicodedata.normalize("NFKD", order.marks.vm_id.rpartition("/")[2]).encode("ascii", "ignore").decode()
    return "-".join(re.findall(r"[a-z0-9]+", plain.lower()))[:most].rstrip("-") or "vm"


def hostname(order: Order) -> str:
    return _slug(order, 63)


def domain_uuid(order: Order) -> str:
    if not re.fullmatch(r"[0-9a-f]{32}", order.uid):
        raise DriverError("a VM's uid must be 32 hex digits")
    return str(UUID(order.uid))


def domain_name(order: Order) -> str:
    return f"berth-{_slug(order, 32)}-{domain_uuid(order)[-12:]}"


def disk_prefix(disk_id: str) -> str:
    """Starts the name of every volume that belongs to the disk."""
    if not re.fullmatch(r"[0-9a-f]{1,64}", disk_id):
        raise DriverError("a disk's id must be hex digits")
    return f"berth-disk-{disk_id}."
