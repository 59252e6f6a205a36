"""Drivers run guests on hosts. Each is imported on use."""

from collections.abc import Mapping
from pathlib import Path

from scheduler.drivers.protocol import Driver
from scheduler.models.errors import StartupError
from scheduler.models.validation import validate


def load_libvirt(options: Mapping[str, object], state_dir: Path) -> Driver:
    from scheduler.drivers.libvirt.settings import LibvirtSettings

    settings = validate(LibvirtSettings, options)
    try:
        from scheduler.drivers.libvirt.driver import LibvirtDriver
    except ModuleNotFoundError as error:
        raise StartupError(f"the module {error.name} is missing; install Berth with its extra `libvirt`") from None
    return LibvirtDriver(settings, state_dir)
