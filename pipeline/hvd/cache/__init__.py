"""The suffix cache, and the features of its drafts. Replay and live decoding share all of it."""
