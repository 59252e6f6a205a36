"""Berth's marks, in a domain's metadata."""

from xml.etree.ElementTree import Element, SubElement, register_namespace

from scheduler.drivers.libvirt.elements import drop, element
from scheduler.models.guests import Marks

NAMESPACE = "urn:berth:guest:1"
PREFIX = "berth"
_TAG = f"{{{NAMESPACE}}}marks"

register_namespace(PREFIX, NAMESPACE)


def marks_element(marks: Marks, tag: str = "marks") -> Element:
    """With no namespace by default, because libvirt's metadata call adds it."""
    return element(tag, installation=marks.installation, vm=marks.vm_id, token=marks.token)


def read_marks(domain: Element) -> Marks | None:
    found = domain.find(f"metadata/{_TAG}")
    if found is None:
        return None
    return Marks(found.get("installation", ""), found.get("vm", ""), found.get("token", ""))


def write_marks(domain: Element, marks: Marks) -> None:
    metadata = domain.find("metadata")
    if metadata is None:
        metadata = SubElement(domain, "metadata")
    drop(metadata, _TAG)
    metadata.append(marks_element(marks, _TAG))


def same_vm(found: Marks | None, wanted: Marks) -> bool:
    """Whatever the placement."""
    return found is not None and (found.installation, found.vm_id) == (wanted.installation, wanted.vm_id)
