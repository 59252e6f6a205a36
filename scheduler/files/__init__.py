"""Readers of the files that users give Berth. Each checks a whole file and returns models."""
