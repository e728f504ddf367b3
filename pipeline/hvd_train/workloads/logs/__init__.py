"""Readers of agents' and servers' logs: a file for each format, listed in `formats.py`."""
