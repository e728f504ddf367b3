"""Sorts logged calls into sessions."""
