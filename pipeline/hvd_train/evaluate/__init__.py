"""The evaluate stage: scores a bundle on the test split."""
