"""Trains an EAGLE3 head or a DFlash drafter on the pipeline's own traces."""
