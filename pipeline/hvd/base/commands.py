"""What the `hvd` and `hvd-train` commands share."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import huggingface_hub
import torch
import transformers
import typer

from hvd.base.errors import HVDError, first_line


@contextmanager
def command() -> Iterator[None]:
    """Libraries stay quiet and send no telemetry, and a user's fault ends in one line."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        yield
    except HVDError as error:
        _fail(str(error))
    except (MemoryError, torch.OutOfMemoryError) as error:
        _fail(f"Out of memory ({first_line(error)}); use a smaller model, dtype or prompt.")
    except OSError as error:
        _fail(f"{first_line(error)}; check the path, its permissions and the free space.")


def _fail(message: str) -> None:
    print("Error:", " ".join(message.splitlines()), file=sys.stderr)
    raise typer.Exit(1)
