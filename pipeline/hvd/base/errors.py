"""The one exception that stands for bad input."""


class HVDError(ValueError):
    """Input that HVD cannot use. The message is one line: the cause, then the cure."""


def first_line(error: BaseException) -> str:
    """A library's error, shortened to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:200] if lines else type(error).__name__
