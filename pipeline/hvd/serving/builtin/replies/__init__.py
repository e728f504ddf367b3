"""Turns a model's tokens into a stream of blocks: reasoning, text and tool calls."""
