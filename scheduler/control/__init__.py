"""The loops that workers run. Each gets its store as an argument."""
