"""Berth's processes: the Celery app (`celery -A workers`), the supervisor, and the `berth` command."""
