"""Keeps requests, counters and setups in a SQLite file, and reads them back. See docs/history.md."""
