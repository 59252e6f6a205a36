"""One supervised process: started, restarted with back-off, and its output put in the log."""

import ctypes
import logging
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

log = logging.getLogger(__name__)

LONGEST_BACKOFF_S = 10.0
# A process that lived this long was not failing at start, so it is restarted at once.
STEADY_S = 5.0
# What Redis and Celery print as warnings on every start and stop.
_ROUTINE = re.compile(
    "Redis is starting|Redis version=|Configuration loaded|Server initialized|vm.overcommit_memory|"
    "Received SIGTERM|User requested shutdown|bye bye|Warm shutdown"
)
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def _die_with_parent() -> None:
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class Child:
    def __init__(self, name: str, command: Sequence[str], folder: Path, environment: Mapping[str, str]) -> None:
        self.name = name
        self._command, self._folder, self._environment = command, folder, environment
        self._process: subprocess.Popen[str] | None = None
        self._started = self._restart_at = 0.0
        self._backoff_s = 0.0
        self._progressed = 0.0
        # Whether it has shown progress since it was last started.
        self.serving = False
        self.failed_starts = 0
        self.last_words = ""

    def keep_running(self, stall_s: float) -> None:
        now = time.monotonic()
        if self._process and self._process.poll() is None and now - self._progressed > stall_s:
            log.error("%s has made no progress for %.0f s; killing it", self.name, now - self._progressed)
            self._process.kill()
            self._process.wait()
        if self._process and self._process.poll() is not None:
            steady = self.serving and now - self._started > STEADY_S
            self._backoff_s = 0 if steady else min(2 * self._backoff_s + 0.1, LONGEST_BACKOFF_S)
            self.failed_starts = 0 if self.serving else self.failed_starts + 1
            log.error("%s ended with status %s; restarting it", self.name, self._process.returncode)
            self._process, self._restart_at, self.serving = None, now + self._backoff_s, False
        if not self._process and now >= self._restart_at:
            self._start()

    def _start(self) -> None:
        self._started = self._progressed = time.monotonic()
        self._process = subprocess.Popen(
            self._command,
            cwd=self._folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="backslashreplace",
            # Ctrl-C reaches only the supervisor, which stops Redis last.
            start_new_session=True,
            preexec_fn=_die_with_parent,
        )
        log.debug("%s started with pid %d", self.name, self._process.pid)
        threading.Thread(target=self._relay, args=(self._process.stdout,), daemon=True).start()

    def _relay(self, output: IO[str]) -> None:
        levels, level = logging.getLevelNamesMapping(), logging.WARNING
        with output:
            for line in filter(None, map(str.rstrip, output)):
                word, _, rest = line.partition(" ")
                # A line without a level, such as part of a traceback, continues the one before.
                level, self.last_words = (levels[word], rest) if word in levels else (level, line)
                log.log(logging.DEBUG if _ROUTINE.search(line) else level, "%s: %s", self.name, self.last_words)

    def note_progress(self) -> None:
        self._progressed, self.serving = time.monotonic(), self._process is not None

    def excuse(self) -> None:
        """For a time in which its progress cannot be seen."""
        self._progressed = time.monotonic()

    def ask_to_stop(self) -> None:
        if self._process:
            self._process.terminate()

    def wait_until_stopped(self, deadline: float) -> None:
        if self._process:
            try:
                self._process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
