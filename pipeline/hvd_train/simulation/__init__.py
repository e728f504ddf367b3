"""Walks a policy along known traces, without running the target."""
