"""Decides which drafts are verified. The decoder, the server and the simulation share it."""
