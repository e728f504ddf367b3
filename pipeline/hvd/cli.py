"""The `hvd` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from hvd.commands import command
from hvd.decoder import Decoder
from hvd.errors import HVDError
from hvd.policies import METHODS

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Hybrid Verified Decoding: the same output, sooner."""


@app.command()
def generate(
    prompt: Annotated[str, typer.Argument(help="The user's message, or - for standard input.")],
    bundle: Annotated[Path, typer.Option(help="The export folder of an hvd-train run.")],
    max_new_tokens: int = 256,
    method: Annotated[str | None, typer.Option(help=f"One of {', '.join(METHODS)}.")] = None,
    model: Annotated[str | None, typer.Option(help="Replaces the bundle's target.")] = None,
    drafter: Annotated[str | None, typer.Option(help="Replaces the bundle's drafter.")] = None,
    device: str = "auto",
    dtype: Annotated[str | None, typer.Option(help="float32, float16 or bfloat16.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
) -> None:
    """Print the model's answer, and on standard error how fast it came."""
    with command():
        text = sys.stdin.buffer.read().decode(errors="surrogateescape") if prompt == "-" else prompt
        if not text.strip():
            raise HVDError("The prompt is empty; give some text.")
        decoder = Decoder.from_pretrained(
            bundle, model=model, device=device, dtype=dtype, drafter=drafter, method=method
        )
        result = decoder.generate(
            text if raw else [{"role": "user", "content": text}], max_new_tokens
        )
        print(result.text)
        tokens, stats = len(result.token_ids), result.stats
        print(
            f"{tokens} tokens in {stats.cycles} passes, {tokens / stats.seconds:.1f} tokens/s",
            file=sys.stderr,
        )
