"""The traces stage: an output for every prompt."""
