"""What `hvd serve --engine builtin` is told."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError

from hvd.base.errors import HVDError
from hvd.base.settings import Settings, first_problem


class ServerSettings(Settings):
    bundle: str | None = None
    model: str | None = None
    head: str | None = None
    no_head: bool = False
    method: str | None = None
    quantize: str | None = None
    remember: bool = True
    cache: str | None = None
    log: Path | None = None
    # `hvd serve` leaves the rest to its engine. Those that vLLM has too bear its names.
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    api_key: list[Annotated[str, Field(pattern=r"^[!-~]+$")]] = Field([], repr=False)
    device: str = "auto"
    dtype: str | None = None
    served_model_name: str | None = None
    max_model_len: int | None = Field(None, ge=2)
    max_num_seqs: int = Field(16, ge=1, le=1024)
    max_queue: int = Field(256, ge=0)
    max_body_mb: float = Field(16, gt=0)
    prefix_cache_gb: float | None = Field(None, ge=0)
    shutdown_timeout: int = Field(60, ge=0)

    @classmethod
    def of(cls, words: Sequence[str], **given: Any) -> Self:
        """`words` are the options that are not `given`, as they were typed."""
        parser = argparse.ArgumentParser(
            argument_default=argparse.SUPPRESS,
            add_help=False,
            allow_abbrev=False,
            exit_on_error=False,
        )
        flags = {name: "--" + name.replace("_", "-") for name in cls.model_fields}
        own = [flag for name, flag in flags.items() if name not in given]
        for flag in own:
            is_list = flag == "--api-key"
            parser.add_argument(
                flag, action="extend" if is_list else "store", nargs=is_list * "+" or None
            )
        if key := os.environ.get("HVD_API_KEY"):
            given["api_key"] = key.split()
        try:
            typed, unknown = parser.parse_known_args(words)
            settings = cls.model_validate(given | vars(typed))
        except argparse.ArgumentError as error:
            raise HVDError(f"Bad {error}.") from None
        except ValidationError as error:
            name, _, problem = first_problem(error).partition(": ")
            raise HVDError(f"Bad option {flags[name.partition('.')[0]]}: {problem}.") from None
        if unknown:
            raise HVDError(
                f"The builtin engine has no option {unknown[0].partition('=')[0]}; "
                f"use --engine vllm, or one of {', '.join(own)}."
            )
        return settings
