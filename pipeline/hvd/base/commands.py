"""What the `hvd` and `hvd-train` commands share."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from hvd.base.errors import HVDError, first_line, is_out_of_memory, printable


@contextmanager
def command() -> Iterator[None]:
    """Libraries stay quiet and send no telemetry, and a user's fault ends in one line.

    The libraries read these variables on import, so a command imports them inside this block.
    """
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        yield
    except HVDError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{first_line(error)}; check the path, its permissions and the free space.")
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        _fail(f"Out of memory ({first_line(error)}); use a smaller model, dtype or prompt.")


def _fail(message: str) -> None:
    print("Error:", printable(" ".join(message.splitlines())), file=sys.stderr)
    raise typer.Exit(1)
