"""Reads what a row holds: its layout, messages, answer, session and time."""
