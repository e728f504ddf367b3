"""The export stage: tunes thresholds and writes the bundle."""
