"""Keeps what users send, such as user data and metadata, out of Flower and the logs."""

import logging
import re
from typing import Any

from celery import Task
from celery.worker.request import Request

_SHOWN_FIELDS = re.compile(r"""^\{'name': (['"]).*?\1, 'tenant': (['"]).*?\2, 'state': [^,]*, 'host': [^,]*""")

# Celery logs each task's arguments and result at these levels.
for _name in ("celery.app.trace", "celery.worker.strategy", "celery.worker.request", "celery.pool"):
    logging.getLogger(_name).setLevel(logging.WARNING)


def summarise_arguments(kwargs: object) -> str:
    if not isinstance(kwargs, dict):
        return "..."
    shown = {
        field: kwargs[field]
        for field in ("name", "tenant", "cpu", "memory")
        if isinstance(kwargs.get(field), str | int)
    }
    if isinstance(kwargs.get("vms"), list):
        shown["vms"] = len(kwargs["vms"])
    return repr(shown)[:300]


class DiscreetRequest(Request):
    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)
        self._argsrepr, self._kwargsrepr = "()", summarise_arguments(self._kwargs)
        self._request_dict.update(argsrepr=self._argsrepr, kwargsrepr=self._kwargsrepr)

    def info(self, safe: bool = False) -> Any:
        return super().info(safe=True)

    def send_event(self, type: str, **fields: Any) -> None:
        if "result" in fields:
            shown = _SHOWN_FIELDS.match(str(fields["result"]))
            fields["result"] = f"{shown[0]}, ...}}" if shown else "..."
        super().send_event(type, **fields)


class DiscreetTask(Task):
    Request = DiscreetRequest
    # Enough for the fields that are shown; building the text of a whole batch would be slow.
    resultrepr_maxsize = 160
