"""All contact with vLLM: its command line, and its worker's internals."""
