"""The pipeline behind `hvd-train`. Internal: only the command and its files are public."""
