"""Beat's scheduler. Any number of beats may run: each tick is sent by whichever claims it, so all stand by for all."""

import logging
import os
import socket
from typing import Any

from celery.beat import Scheduler

from scheduler.models import queues
from scheduler.models.errors import UnavailableError
from workers import context

log = logging.getLogger(__name__)

NAME_VARIABLE = "BERTH_PROCESS_NAME"


class SharedScheduler(Scheduler):
    """Keeps no file: every task is due again within seconds anyway."""

    _closed = False

    def close(self) -> None:
        self._closed = True
        super().close()

    def install_default_entries(self, data: object) -> None:
        """Celery's own periodic task cleans up results, which Redis expires by itself."""

    def setup_schedule(self) -> None:
        super().setup_schedule()
        # Celery would wait an interval first, while work that a restart has stalled lies about.
        for entry in self.schedule.values():
            entry.last_run_at -= entry.schedule.run_every

    def tick(self, *args: Any, **kwargs: Any) -> Any:
        # On SIGTERM Celery closes the scheduler and raises SystemExit, which is lost if that happens inside a __del__.
        if self._closed:
            raise SystemExit
        try:
            pause_s = super().tick(*args, **kwargs)
            context.pulse(os.environ.get(NAME_VARIABLE) or f"beat@{socket.gethostname()}")
        except UnavailableError as error:
            log.warning("%s", error)
            return 0.5
        return pause_s

    def apply_entry(self, entry: Any, producer: Any = None) -> None:
        """The script that claims the tick also sends it, which works even when Redis' memory is full."""
        try:
            context.store().upkeep.claim_tick(entry.task, entry.schedule.seconds, send_to=queues.MAINTENANCE)
        except UnavailableError as error:
            log.warning("%s skipped: %s", entry.task, error)

    @property
    def producer(self) -> None:
        """So that beat needs no connection to the broker."""
