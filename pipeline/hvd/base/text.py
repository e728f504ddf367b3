"""Text as clients send it."""


def whole_characters(text: str) -> str:
    """Replaces half a surrogate pair, which JavaScript leaves when it cuts a string in an emoji."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
