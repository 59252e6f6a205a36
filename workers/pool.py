"""A solo pool that, when requests are queueing, stores a run of them in one round trip before it runs their tasks.

Each task still runs by itself, with its own result, events and acknowledgement; it just finds its answer waiting.
"""

import logging
from typing import Any

from celery.concurrency import solo
from celery.concurrency.base import apply_target
from kombu.asynchronous import get_event_loop

from scheduler.models.errors import BerthError
from workers import context

log = logging.getLogger(__name__)

MOST_GATHERED = 32
# Another worker may take the messages that this one expects.
LONGEST_WAIT_S = 0.02
SCHEDULE_TASK = "berth.schedule_vm"
GATHERED_TASKS = {SCHEDULE_TASK}


class GatheringSoloPool(solo.TaskPool):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.on_apply = self._gather
        self._held: list[tuple[Any, tuple[Any, ...], Any, dict[str, Any]]] = []
        self._expected = 0
        self._timer: Any = None

    def _gather(self, target: Any, args: tuple[Any, ...], kwargs: Any, **options: Any) -> None:
        task, _, request = args[:3]
        self._held.append((target, args, kwargs, options))
        if task in GATHERED_TASKS and len(self._held) == 1:
            self._expected = 1 + _queued(request["delivery_info"]["routing_key"])
        if task not in GATHERED_TASKS or len(self._held) >= min(self._expected, MOST_GATHERED):
            self._run_held()
        elif not self._timer:
            self._timer = get_event_loop().call_later(LONGEST_WAIT_S, self._stop_waiting)

    def _stop_waiting(self) -> None:
        self._run_held()
        # Acknowledgements and events go out on the loop's next turn, which would otherwise wait for a message.
        get_event_loop().call_later(0.001, lambda: None)

    def _run_held(self) -> None:
        held, self._held = self._held, []
        if self._timer:
            self._timer.cancel()
            self._timer = None
        requests = [args[2] for _, args, _, _ in held if args[0] == SCHEDULE_TASK and not args[2]["args"]]
        if len(requests) > 1:
            _answer_ahead(requests)
        for target, args, kwargs, options in held:
            try:
                apply_target(target, args, kwargs, **options)
            except Exception as error:
                # It is delivered again; the tasks behind it must still run.
                log.error("task_interrupted task=%s: %s", args[0], type(error).__name__)
        context.answers.clear()


def _queued(queue: str) -> int:
    try:
        return context.store().upkeep.queue_length(queue)
    except BerthError:
        return 0


def _answer_ahead(requests: list[dict[str, Any]]) -> None:
    wait = not all(request.get("ignore_result") for request in requests)
    try:
        context.answers.update(context.client().schedule_each({r["id"]: r["kwargs"] for r in requests}, wait=wait))
    except BerthError as error:
        # Each task now makes its own call, which is safe to repeat, and reports the error itself.
        log.debug("could not answer ahead: %s", error)
