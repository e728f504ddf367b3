"""Drafting for a server that runs the target itself."""
