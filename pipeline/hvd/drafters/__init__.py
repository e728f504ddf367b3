"""Fallback drafters: what proposes tokens when the cache's draft is not worth verifying."""
