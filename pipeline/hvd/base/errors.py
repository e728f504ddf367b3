"""The one exception that stands for bad input."""


class HVDError(ValueError):
    """Input that HVD cannot use. The message is one line: the cause, then the cure."""


def first_line(error: BaseException) -> str:
    """A library's error, shortened to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:200] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return "MemoryError" in type(error).__name__ or (
        isinstance(error, RuntimeError) and "allocate memory" in str(error)
    )
