"""The paper's sixteen datasets, and any other on the hub."""
