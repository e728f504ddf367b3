"""Synthetic workloads that need no download."""
