"""Runs the operator's fence command for dead hosts that hold shared disks."""

import logging
import os
import signal
import subprocess
import threading

from scheduler.models.errors import BerthError
from scheduler.settings import Settings
from scheduler.store import Store

log = logging.getLogger(__name__)

AT_ONCE = 16
RETRY_S = 10


def fence_dead_hosts(store: Store, settings: Settings) -> list[threading.Thread]:
    """Each command runs in a thread, so that a slow one holds up nothing. Returns those that were started."""
    if not settings.fence_command:
        return []
    room = AT_ONCE - sum(thread.name == __name__ for thread in threading.enumerate())
    claimed = store.hosts.claim_fences(settings.fence_timeout + RETRY_S, room)
    threads = [
        threading.Thread(target=_fence, args=(store, settings, *host), name=__name__, daemon=True) for host in claimed
    ]
    for thread in threads:
        thread.start()
    return threads


def _fence(store: Store, settings: Settings, host: str, died: str) -> None:
    try:
        if problem := _run([*settings.fence_command, host], settings.fence_timeout):
            log.error("fence_failed host=%s: the command %s; its VMs stay lost, and it is tried again", host, problem)
            store.hosts.retry_fence(host, RETRY_S)
            return
        store.hosts.fence([host], died)
        store.hosts.retry_fence(host, 0)
        log.warning("host_fenced host=%s", host)
        store.hosts.settle()
    except BerthError as error:
        log.error("fence_failed host=%s: %s", host, error)


def _run(command: list[str], timeout_s: float) -> str | None:
    """Returns what went wrong. The command and its output may hold a password, so neither is logged."""
    quiet = subprocess.DEVNULL
    try:
        process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
    except OSError as error:
        return f"could not be run ({error.strerror})"
    try:
        return f"ended with status {process.returncode}" if process.wait(timeout_s) else None
    except subprocess.TimeoutExpired:
        # With its children, so that none powers the host off long after Berth has given up.
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return f"took longer than {timeout_s:g} s"
