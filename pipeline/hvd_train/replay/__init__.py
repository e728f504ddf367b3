"""The replay stage: features and labels at every position of the traces."""
