"""Finds earlier positions by the target's hidden state, and offers what followed them."""
