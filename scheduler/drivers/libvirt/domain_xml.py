"""A guest's definition: how it is written, read and resized."""

from xml.etree.ElementTree import Element

from scheduler.drivers.libvirt.elements import attribute, drop, element
from scheduler.drivers.libvirt.machine import Machine
from scheduler.drivers.libvirt.marks import write_marks
from scheduler.drivers.libvirt.names import domain_name, domain_uuid
from scheduler.drivers.libvirt.storage import Paths
from scheduler.drivers.protocol import DriverError
from scheduler.models.guests import Order

DISK_TARGET = "vda"
SEED_TARGET = "vdb"

_MACHINE_TYPES = {"x86_64": "q35", "aarch64": "virt"}
_EMULATED_CPUS = {"x86_64": "qemu64", "aarch64": "cortex-a57"}


def define(order: Order, machine: Machine, cpu_model: str | None, paths: Paths, interface: Element | None) -> Element:
    x86 = machine.arch == "x86_64"
    os_type = element("type", "hvm", arch=machine.arch)
    if machine.arch in _MACHINE_TYPES:
        os_type.set("machine", _MACHINE_TYPES[machine.arch])
    firmware = {"firmware": "efi"} if machine.arch == "aarch64" else {}
    devices = element(
        "devices",
        _disk(paths.disk, "qcow2", DISK_TARGET) if paths.disk else None,
        # Not a CD-ROM: the kernels of some cloud images have only virtio drivers.
        _disk(paths.seed, "raw", SEED_TARGET, element("readonly")),
        interface,
        element("serial", element("log", file=paths.log, append="on"), type="pty"),
        element("graphics", element("listen", type="address", address="127.0.0.1"), type="vnc", autoport="yes"),
        element("video", element("model", type="vga" if x86 else "virtio")),
        element("rng", element("backend", "/dev/urandom", model="random"), model="virtio"),
        element("panic", model="isa") if x86 else None,
    )
    domain = element(
        "domain",
        element("name", domain_name(order)),
        element("uuid", domain_uuid(order)),
        element("memory", order.memory_mib, unit="MiB"),
        element("vcpu", order.cpu),
        element("os", os_type, element("boot", dev="hd"), **firmware),
        element("features", element("acpi"), element("apic") if x86 else None) if x86 or firmware else None,
        _cpu(machine, cpu_model),
        element("clock", offset="utc"),
        element("on_poweroff", "destroy"),
        element("on_reboot", "restart"),
        # Only the reconciler restarts a guest, after it has claimed the VM.
        element("on_crash", "destroy"),
        devices,
        type="kvm" if machine.kvm else "qemu",
    )
    write_marks(domain, order.marks)
    return domain


def _disk(path: str, kind: str, target: str, extra: Element | None = None) -> Element:
    driver = element("driver", name="qemu", type=kind)
    where = element("source", file=path), element("target", dev=target, bus="virtio")
    return element("disk", driver, *where, extra, type="file", device="disk")


def _cpu(machine: Machine, model: str | None) -> Element | None:
    if model is None and machine.kvm:
        # KVM on ARM offers nothing but the host's own CPU.
        model = "host-passthrough" if machine.arch == "aarch64" else "host-model"
    if model in ("host-model", "host-passthrough"):
        return element("cpu", mode=model)
    model = model or _EMULATED_CPUS.get(machine.arch)
    return element("cpu", element("model", model, fallback="forbid"), mode="custom") if model else None


def cpu_count(domain: Element) -> int:
    return int(attribute(domain, "vcpu", "current") or domain.findtext("vcpu", "1"))


def memory_mib(domain: Element) -> int:
    """libvirt always answers in KiB."""
    return -(-int(domain.findtext("memory", "0")) // 1024)


def vnc_port(domain: Element) -> int | None:
    port = int(attribute(domain, "devices/graphics[@type='vnc']", "port") or -1)
    return port if port > 0 else None


def serial_log(domain: Element) -> str | None:
    for device in ("devices/serial", "devices/console"):
        if path := attribute(domain, f"{device}/log", "file") or attribute(
            domain, f"{device}[@type='file']/source", "path"
        ):
            return path
    return None


def resize(domain: Element, order: Order) -> None:
    """Changes a definition that someone else wrote as little as the new size allows."""
    new_cpu, new_memory = order.cpu != cpu_count(domain), order.memory_mib != memory_mib(domain)
    if (new_cpu or new_memory) and domain.find("cpu/numa") is not None:
        raise DriverError("the guest has NUMA cells, which Berth cannot resize; change them with virsh edit")
    if new_cpu:
        for vcpu in domain.iterfind("vcpu"):
            vcpu.text = str(order.cpu)
            vcpu.attrib.pop("current", None)
        # Both spell out the old count.
        drop(domain, "vcpus")
        for cpu in domain.iterfind("cpu"):
            drop(cpu, "topology")
    if new_memory:
        drop(domain, "currentMemory")
        for memory in domain.iterfind("memory"):
            memory.text = str(order.memory_mib * 1024)
