"""Reads the rows of users' files."""
