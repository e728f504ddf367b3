"""One module per pipeline stage, and the `hvd-train` command that runs them."""
