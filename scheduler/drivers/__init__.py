"""Drivers run guests on hosts. Each is imported on use."""
