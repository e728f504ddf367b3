"""Reads users' files, logs and datasets into conversations. docs/own-data.md is the manual."""
