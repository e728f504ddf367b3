"""The one decode loop, its methods, and what a tenant remembers between requests."""
