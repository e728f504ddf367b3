"""The one exception that stands for bad input, and how other people's text is quoted."""

import re

# Control codes but tab and newline, the marks that reverse text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NO_MEMORY = re.compile("allocate memory|out of memory|ALLOC_FAILED")


class HVDError(ValueError):
    """Input that HVD cannot use. The message is one line: the cause, then the cure."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a file, a bundle or a server


class RequestFault(HVDError):
    """One request has failed through no fault of its input, and the others go on."""


class OutOfMemory(RequestFault):
    """A request does not fit into the memory, even alone."""


def printable(text: str) -> str:
    """The text with whatever a terminal would obey spelled out, as Python writes it."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def first_line(error: BaseException) -> str:
    """A library's error, shortened to fit inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:200] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator, cuBLAS and Triton raise a plain RuntimeError."""
    return "MemoryError" in type(error).__name__ or (
        isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    )
