"""Trains an EAGLE3 head on the pipeline's own traces."""
