"""HVD's own server, which speaks OpenAI's API."""
