"""Checks and times the GPU path on random weights. It needs torch, transformers and numba only."""
