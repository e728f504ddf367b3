"""The APIs. Each converts a body into the server's request, and blocks into its response."""
