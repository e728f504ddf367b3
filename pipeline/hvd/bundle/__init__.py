"""What a run exports and a decoder loads: the manifest, the predictors and warm caches."""
