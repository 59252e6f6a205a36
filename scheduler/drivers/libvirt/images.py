"""Base images: fetched once for each pool, and verified before anything reads them as a disk."""

import hashlib
import os
import re
import struct
import tempfile
import threading
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit
from urllib.request import url2pathname, urlopen

from scheduler.drivers.libvirt.pool import Pool
from scheduler.drivers.protocol import DriverError
from scheduler.models.guests import Image

_SILENCE_TIMEOUT_S = 60
_CHUNK_BYTES = 2**20
_CHECKSUM = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")

# Magic, version, offset of the backing file's name, virtual size, encryption, incompatible features.
_QCOW2_HEADER = struct.Struct(">4sIQ8xQI36xQ")
_QCOW2_MAGIC = b"QFI\xfb"
_QCOW2_EXTERNAL_DATA = 1 << 2
# These would pass for raw disks, and then not boot.
_OTHER_FORMATS = {
    b"\x1f\x8b\x08": "gzip",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bzip2",
    b"PK\x03\x04": "zip",
    b"KDMV": "VMDK",
    b"# Disk DescriptorFile": "VMDK",
    b"vhdxfile": "VHDX",
    b"conectix": "VHD",
    b"<<< ": "VDI",
    b"QED\0": "QED",
}


@dataclass(frozen=True, slots=True)
class Base:
    """An image in a pool. Its name holds its size and format, so that neither is ever guessed from its content."""

    volume: str

    @property
    def stem(self) -> str:
        return self.volume.partition(".")[0]

    @property
    def size_bytes(self) -> int:
        return int(self.volume.split(".")[-2])

    @property
    def format(self) -> str:
        return self.volume.split(".")[-1]


class Images:
    def __init__(self, staging_dir: Path) -> None:
        self._staging_dir = staging_dir
        self._fetching: dict[str, threading.Lock] = {}

    def provide(self, pool: Pool, image: Image) -> Base:
        if not _CHECKSUM.fullmatch(image.checksum):
            raise DriverError(f"image {image.name!r}: the checksum must be sha256:HEX or sha512:HEX")
        stem = f"berth-image-{image.checksum.partition(':')[2][:64]}"
        with self._fetching.setdefault(stem, threading.Lock()):
            return Base(pool.published(stem) or self._fetch(pool, image, stem))

    def _fetch(self, pool: Pool, image: Image, stem: str) -> str:
        self._staging_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._staging_dir) as staged:
            try:
                _download(image, staged)
                kind, size_bytes = _inspect(staged)
            except (OSError, HTTPException, ValueError) as error:
                raise DriverError(f"image {image.name!r}: {error}") from None
            return pool.publish(stem, f"{size_bytes}.{kind}", staged)


def _open_url(url: str) -> IO[bytes]:
    parts = urlsplit(url)
    if parts.username is not None:
        raise ValueError("the URL must not hold a user or a password")
    if parts.scheme in ("http", "https"):
        response: IO[bytes] = urlopen(url, timeout=_SILENCE_TIMEOUT_S)
        return response
    if parts.scheme != "file" or parts.netloc not in ("", "localhost"):
        raise ValueError("the URL must start with http://, https:// or file:///")
    path = Path(url2pathname(parts.path))
    # A device or a pipe might never end.
    if not path.is_file():
        raise ValueError(f"{path} is not a file on this host")
    return path.open("rb")


def _download(image: Image, staged: IO[bytes]) -> None:
    algorithm, _, expected = image.checksum.partition(":")
    digest = hashlib.new(algorithm)
    with _open_url(image.url) as source:
        while chunk := source.read(_CHUNK_BYTES):
            digest.update(chunk)
            staged.write(chunk)
    if digest.hexdigest() != expected:
        raise ValueError(f"its checksum is {algorithm}:{digest.hexdigest()}, not {image.checksum}")


def _inspect(staged: IO[bytes]) -> tuple[str, int]:
    """The format, and the size that a guest sees."""
    staged.seek(0)
    header = staged.read(_QCOW2_HEADER.size)
    if len(header) < _QCOW2_HEADER.size:
        raise ValueError("is too short to be a disk")
    for magic, name in _OTHER_FORMATS.items():
        if header.startswith(magic):
            raise ValueError(f"is a {name} file; convert it to raw or qcow2")
    magic, version, backing_offset, size_bytes, encryption, features = _QCOW2_HEADER.unpack(header)
    if magic != _QCOW2_MAGIC:
        return "raw", staged.seek(0, os.SEEK_END)
    if version not in (2, 3) or encryption:
        raise ValueError("is encrypted, or not of qcow version 2 or 3; convert it with qemu-img")
    # Either would let an image show its guest any file on the host.
    if backing_offset or (version == 3 and features & _QCOW2_EXTERNAL_DATA):
        raise ValueError("has a backing file or an external data file; flatten it with qemu-img convert")
    return "qcow2", size_bytes
