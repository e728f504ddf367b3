"""`hvd-train --check-gpu`, for a checkout on a machine where HVD is not installed."""

import argparse  # typer's newer parsers need pydantic
import sys
from pathlib import Path

import typer

from hvd.base.commands import command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    try:
        with command():
            from hvd_train.gpu_check.run import OUTPUT, check_gpu

            check_gpu(options.device, options.dtype, options.output or OUTPUT)
    except typer.Exit as end:
        sys.exit(end.exit_code)


if __name__ == "__main__":
    main()
