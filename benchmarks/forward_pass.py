"""Times the lean pass against the stock one, and against reading the model's weights once.

python benchmarks/forward_pass.py HuggingFaceTB/SmolLM2-360M-Instruct --dtype float32
"""

import statistics
from functools import partial

import torch
import typer

from hvd.commands import command
from hvd.loading import load_model
from hvd.machine import describe_machine
from hvd.targets.interface import Block
from hvd.targets.select import make_target
from hvd.targets.stock import StockTarget
from hvd.tree import Tree
from interleaving import interleave, print_table

SIZES = (1, 4, 16, 64)


def prefilled(target, context):
    session = target.open(1, context + max(SIZES))
    session.verify([Block([1] * (context - 1), Tree.chain(1))])
    session.keep([[0]])
    return session


def one_pass(session, tokens, _):
    session.verify([Block([], Tree.chain(1, [1] * (tokens - 1)))])
    session.keep([[0]])
    session.rewind(1)


@torch.inference_mode()
def main(model: str, dtype: str = "float32", context: int = 512, rounds: int = 7):
    stock = load_model(model, dtype)
    # As float32 words, because a sum of those waits for memory and not for arithmetic.
    weights = torch.cat([weight.flatten() for weight in stock.parameters()]).view(torch.float32)
    contenders = {"reading": lambda _: weights.sum()}
    for name, target in (("lean", make_target(stock)), ("stock", StockTarget(stock))):
        session = prefilled(target, context)
        contenders |= {(name, size): partial(one_pass, session, size) for size in SIZES}
    seconds, _ = interleave(contenders, range(rounds))
    ms = {name: 1000 * statistics.median(times) for name, times in seconds.items()}

    print(f"{model}, {dtype}, {context} tokens of context, {describe_machine(stock.device)}")
    print(f"Reading the weights once takes {ms['reading']:.1f} ms.")
    rows = [
        (size, f"{ms['stock', size]:.0f}", f"{lean:.0f}", f"{lean / ms['reading']:.2f}x")
        for size in SIZES
        for lean in [ms["lean", size]]
    ]
    print_table(["tokens", "stock ms", "lean ms", "lean vs reading"], rows)


if __name__ == "__main__":
    typer.run(command()(main))
