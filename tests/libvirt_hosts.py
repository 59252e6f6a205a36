"""Real libvirt session daemons that stand in for hosts, and boot sectors that stand in for guests."""

import hashlib
import os
import pwd
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil
import pytest

from scheduler.drivers.libvirt.settings import LibvirtSettings
from scheduler.models.guests import Image
from tests.support import wait_until

Result = TypeVar("Result")
GuestKind = Literal["ticker", "poweroff", "panic", "obedient"]

TICK = "."
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_AS_ROOT = os.geteuid() == 0
# What the first daemon learned about QEMU, by file name. It saves each later one seconds.
_probed: dict[str, bytes] = {}
# Runs a daemon and reaps its orphans. libvirt waits until a dead QEMU is reaped, which a container's init does late.
_REAPER = """
import contextlib, ctypes, os, subprocess, sys
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
print(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, flush=True)
with contextlib.suppress(ChildProcessError):
    while True:
        os.wait()
"""


def require_libvirt() -> None:
    """Skips, or fails under CI. At the top of a module, it does so for the whole module."""
    programs = ["libvirtd", "qemu-system-x86_64", "qemu-img", *(["setpriv"] if _AS_ROOT else [])]
    missing = [name for name in programs if not shutil.which(name, path=_PATH)]
    missing += [f"Python's {name}" for name in ("libvirt", "pycdlib") if not _is_installed(name)]
    if missing:
        reason = f"needs {', '.join(missing)}"
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason, allow_module_level=True)


def _is_installed(module: str) -> bool:
    # A folder of that name, such as tests/libvirt, has no origin.
    return getattr(find_spec(module), "origin", None) is not None


def wait_for(condition: Callable[[], Result], timeout_s: float = 30) -> Result:
    return wait_until(condition, timeout_s)


def _hand_over(path: Path) -> Path:
    if _AS_ROOT:
        nobody = pwd.getpwnam("nobody")
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    return path


def _make_dir(path: Path) -> Path:
    path.mkdir()
    return _hand_over(path)


class LibvirtHost:
    def __init__(self, name: str, home: Path, shared_dir: Path | None) -> None:
        self.name, self.home = name, _make_dir(home)
        self.state_dir = _make_dir(home / "state")
        self.pool_dir = home / "pool"
        if shared_dir:
            # Each host sees the shared storage under a path of its own.
            self.pool_dir.symlink_to(shared_dir)
        self.uri = f"qemu+unix:///session?socket={home}/libvirt/libvirt-sock"
        self.settings = LibvirtSettings(uri=self.uri, pool_path=self.pool_dir, shared=shared_dir is not None)
        self._daemon: psutil.Process | None = None
        self._reapers: list[subprocess.Popen[bytes]] = []
        self.probe_cache = home
        for folder in (".cache", "libvirt", "qemu", "cache", "capabilities"):
            self.probe_cache = _make_dir(self.probe_cache / folder)
        for file_name, content in _probed.items():
            (self.probe_cache / file_name).write_bytes(content)
        config = _make_dir(_make_dir(home / ".config") / "libvirt")
        (config / "libvirtd.conf").write_text(f'host_uuid = "{uuid.uuid4()}"\n')
        # Daemons that share a range of ports race for the first free one.
        port = random.SystemRandom().randrange(10_000, 32_000, 100)
        (config / "qemu.conf").write_text(
            'stdio_handler = "file"\n'
            f"remote_display_port_min = {port}\nremote_display_port_max = {port + 49}\n"
            f"migration_port_min = {port + 50}\nmigration_port_max = {port + 99}\n"
        )

    def connect(self) -> Any:
        """A libvirt connection, which can be used in a `with`."""
        from scheduler.drivers.libvirt.connection import open_connection

        return open_connection(self.uri)

    def start_daemon(self, *, wait: bool = True) -> None:
        command = ["libvirtd"]
        if _AS_ROOT:
            nobody = pwd.getpwnam("nobody")
            command = ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups", *command]
        environment = {"PATH": _PATH, "HOME": str(self.home), "XDG_RUNTIME_DIR": str(self.home)}
        with (self.home / "libvirtd.log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
            reaper = subprocess.Popen([sys.executable, "-Ic", _REAPER, *command], env=environment, cwd="/", **streams)
        self._reapers.append(reaper)
        with reaper.stdout:
            self._daemon = psutil.Process(int(reaper.stdout.readline()))
        if wait:
            wait_for(self.answers)

    def answers(self) -> bool:
        from scheduler.drivers.protocol import DriverError

        assert self._daemon and self._daemon.is_running(), (self.home / "libvirtd.log").read_text()
        with suppress(DriverError), self.connect() as connection:
            return bool(connection.getCapabilities())
        return False

    def stop_daemon(self) -> None:
        """Its guests keep running."""
        daemon, self._daemon = self._daemon, None
        if daemon:
            with suppress(psutil.NoSuchProcess):
                daemon.terminate()
                with suppress(psutil.TimeoutExpired):
                    daemon.wait(5)
                daemon.kill()
                daemon.wait()

    def restart_daemon(self) -> None:
        self.stop_daemon()
        self.start_daemon()

    def guest_process(self, domain_name: str) -> psutil.Process:
        process = psutil.Process(int((self._run_dir / f"{domain_name}.pid").read_text()))
        # A stale file may name a process that is not this host's.
        if str(self.home) not in " ".join(process.cmdline()):
            raise psutil.NoSuchProcess(process.pid)
        return process

    def kill_guest(self, domain_name: str) -> None:
        """Kills the guest's QEMU, which libvirt reports as a crash."""
        self.guest_process(domain_name).kill()

    def close(self) -> None:
        """Ends the daemon and all that it started."""
        wait_for(self._kill_descendants)

    def _kill_descendants(self) -> bool:
        """Whether none is left. A reaper exits after its last one."""
        self._reapers = [reaper for reaper in self._reapers if reaper.poll() is None]
        for reaper in self._reapers:
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(reaper.pid).children(recursive=True):
                    process.kill()
        return not self._reapers

    @property
    def _run_dir(self) -> Path:
        return self.home / "libvirt" / "qemu" / "run"


@contextmanager
def libvirt_hosts(count: int = 2, shared: bool = False) -> Iterator[list[LibvirtHost]]:
    """Hosts named a, b, c..., each with a pool of its own, or all with one."""
    require_libvirt()
    with ExitStack() as stack:
        # Not pytest's folder: that is private to its user, and too long for the path of a socket.
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="lv", ignore_cleanup_errors=True)))
        shared_dir = _make_dir(root / "shared") if shared else None
        _hand_over(root)
        hosts = [LibvirtHost(name, root / name, shared_dir) for name in "abcdefgh"[:count]]
        for host in hosts:
            stack.callback(host.close)
            host.start_daemon(wait=False)
        for host in hosts:
            wait_for(host.answers)
            _probed.update({file.name: file.read_bytes() for file in host.probe_cache.iterdir()})
        yield hosts


def boots(console: str) -> list[int]:
    """The count that the guest printed at each boot. It keeps it on its disk, so 1 means a fresh disk."""
    return [int(count) for count in re.findall(r"BOOT (\d\d)\n", console)]


def ticks(console: str) -> int:
    """Rises by about 18 a second while the guest runs."""
    return console.count(TICK)


def _print(text: str) -> str:
    return "".join(f"b0{byte:02x} ee" for byte in text.encode())  # mov al, byte; out dx, al


def _loop(body: str, jump: str = "eb") -> str:
    return f"{body} {jump}{254 - len(bytes.fromhex(body)):02x}"


def boot_sector(kind: GuestKind) -> bytes:
    """16-bit x86 code. The BIOS loads it at 0x7c00, with its drive in dl."""
    second_sector = "bb007e b90200 b600 cd13"  # bx = 0x7e00; cylinder 0, sector 2; head 0; int 0x13
    start = [
        "31c0 8ed8 8ec0 8ed0 bc007c fb",  # ds = es = ss = 0; sp = 0x7c00; sti
        f"52 b80102 {second_sector} 5a",  # read the count
        "fe06007e",  # inc byte [0x7e00]
        f"b80103 {second_sector}",  # write it back
        "baf803",  # dx = the serial port
        _print("\nBOOT "),
        "a0007e d40a 053030 86c4 ee 88e0 ee",  # the count, in two decimal digits
        _print("\n"),
    ]
    tick = f"f4 {_print(TICK)}"  # hlt, until the timer fires
    pause = "b90900" + _loop(tick, jump="e2")  # nine ticks
    power_off = "ba0406 b80020 ef" + _loop("f4")  # sleep state 5 to ACPI's control register
    rest = {
        "ticker": _loop(tick),
        "poweroff": pause + power_off,
        "panic": pause + "ba0505 b001 ee" + _loop("f4"),  # to the pvpanic port
        # Enables the power button, and polls its status bit after each tick.
        "obedient": "ba0206 b80001 ef" + _loop(f"baf803 {tick} ba0006 ed f6c401", jump="74") + power_off,
    }[kind]
    return bytes.fromhex(" ".join([*start, rest])).ljust(510, b"\0") + b"\x55\xaa"


def disk_image(kind: GuestKind = "ticker", image_format: Literal["raw", "qcow2"] = "raw") -> bytes:
    raw = boot_sector(kind).ljust(2**20, b"\0")
    if image_format == "raw":
        return raw
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "raw").write_bytes(raw)
        subprocess.run(["qemu-img", "convert", "-f", "raw", "-O", "qcow2", "raw", "qcow2"], cwd=folder, check=True)
        return Path(folder, "qcow2").read_bytes()


_served: dict[str, bytes] = {}
_requested: list[str] = []


class _ImageHandler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        _requested.append(self.path)
        if self.path not in _served:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(_served[self.path])))
        self.end_headers()
        self.wfile.write(_served[self.path])

    def log_message(self, *_: Any) -> None:
        pass


@cache
def _image_server() -> str:
    server = ThreadingHTTPServer(("127.0.0.1", 0), _ImageHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def serve_bytes(content: bytes, name: str = "image") -> Image:
    """Served on loopback for as long as this process lives."""
    path = f"/{uuid.uuid4().hex}"
    _served[path] = content
    return Image(name, _image_server() + path, f"sha256:{hashlib.sha256(content).hexdigest()}")


def serve_image(kind: GuestKind = "ticker", image_format: Literal["raw", "qcow2"] = "raw") -> Image:
    """A guest of 1 MiB, named after its kind, that needs 32 MiB of memory. It prints its boots, then ticks.

    A ticker ignores requests to shut down, and an obedient guest follows them. The others end after half a second.
    """
    return serve_bytes(disk_image(kind, image_format), kind)


def downloads(image: Image) -> int:
    return _requested.count(image.url.removeprefix(_image_server()))
