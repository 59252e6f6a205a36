"""The Celery app. `celery -A workers` looks for it under this module's name."""

import os
import runpy
from pathlib import Path

from celery import Celery
from celery.app.defaults import SETTING_KEYS

from workers import guard

guard.install()
# For `celery -A workers flower`, which would listen on every interface.
os.environ.setdefault("FLOWER_ADDRESS", "127.0.0.1")

app = Celery("berth", include=["workers.tasks"], task_cls="workers.discreet:DiscreetTask")
# By path, because Celery would prefer a celeryconfig.py in the current folder, which may be someone else's.
_config = runpy.run_path(str(Path(__file__).parents[1] / "celeryconfig.py"))
app.config_from_object({name: value for name, value in _config.items() if name in SETTING_KEYS})
