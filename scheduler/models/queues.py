"""The Celery queues, and the tasks that scripts send by themselves."""

REQUESTS = "berth"
PLACEMENT = "berth.placement"
MAINTENANCE = "berth.maintenance"

PLACE_TASK = "berth.place"
PROBE_TASK = "berth.probe"


def probe_queue(worker: str) -> str:
    return f"berth.probe.{worker}"
