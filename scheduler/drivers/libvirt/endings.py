"""Why guests stopped. libvirt forgets that when it restarts, and a guest that has left must not look bootable."""

import json
import logging
from pathlib import Path

from scheduler.models.guests import GuestState

log = logging.getLogger(__name__)


class Endings:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._known = {key: GuestState(state) for key, state in json.loads(path.read_bytes()).items()}
        except (OSError, ValueError, AttributeError):
            self._known = {}

    @property
    def known(self) -> dict[str, GuestState]:
        return dict(self._known)

    def replace(self, endings: dict[str, GuestState]) -> None:
        if endings == self._known:
            return
        self._known = endings
        draft = self._path.with_suffix(".new")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(endings))
            draft.replace(self._path)
        except OSError as error:
            # A full disk must not hide the guests.
            log.warning("cannot record why guests stopped: %s", error)
