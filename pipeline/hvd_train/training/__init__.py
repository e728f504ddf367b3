"""The train and drafter stages."""
