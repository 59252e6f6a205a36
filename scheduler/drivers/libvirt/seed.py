"""The NoCloud volume from which cloud-init sets a guest up."""

import io

import pycdlib
import yaml

from scheduler.drivers.libvirt.names import hostname
from scheduler.models.guests import Order


def seed_files(order: Order) -> dict[str, bytes]:
    # Keys go in the metadata, so the user data can be in any format and is passed on untouched.
    metadata = {
        "instance-id": f"berth-{order.uid}",
        "local-hostname": hostname(order),
        "public-keys": list(order.ssh_keys),
    }
    return {
        "meta-data": yaml.safe_dump(metadata).encode(),
        "user-data": (order.user_data or "#cloud-config\n{}\n").encode(errors="replace"),
    }


def seed_iso(files: dict[str, bytes]) -> io.BytesIO:
    iso, written = pycdlib.PyCdlib(), io.BytesIO()
    iso.new(vol_ident="cidata", joliet=3, rock_ridge="1.09")
    for name, content in files.items():
        short_name = name.replace("-", "").upper()
        iso.add_fp(io.BytesIO(content), len(content), f"/{short_name}.;1", rr_name=name, joliet_path=f"/{name}")
    iso.write_fp(written)
    iso.close()
    return written
