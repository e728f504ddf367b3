"""Checks and times the GPU path on random weights in Qwen3-8B's shape. It downloads nothing.

python benchmarks/gpu_path.py --dtype float16

It needs 24 GB of GPU memory. With --tiny it runs anywhere, to check the script itself.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM, Qwen3Config

from hvd.base.commands import command
from hvd.base.errors import HVDError
from hvd.base.settings import DraftSettings
from hvd.base.tree import Tree
from hvd.drafters.eagle3.head import weight_shapes
from hvd.engine.methods import make_policy
from hvd.engine.runtime import Runtime
from hvd.native.logits import best_tokens
from hvd.requests.results import result_of
from hvd.targets.interface import Block
from hvd.targets.lean.fixed import WIDTHS, FixedTarget
from hvd.targets.lean.session import LeanTarget
from hvd.targets.loading import DTYPES, pick_device
from hvd.targets.model import Model
from hvd.targets.stock import StockTarget
from hvd_train.evaluate.exactness import Exactness
from hvd_train.evaluate.timing import machine, run_request
from hvd_train.training.eagle3.train import head_config, save_head
from interleaving import interleave, print_table

QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
TINY = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 8}
ROUNDS = 15


def random_head(stock, folder):
    config = head_config(stock.config, "", 32_000, None)
    config = config.model_copy(update={"num_key_value_heads": stock.config.num_key_value_heads})
    weights = {name: 0.02 * torch.randn(shape) for name, shape in weight_shapes(config).items()}
    save_head(folder, config, weights, torch.arange(32_000))
    return folder


def one_pass(session, width):
    best_tokens(session.verify({0: Block([], Tree.chain(1, [1] * (width - 1)))})[0].logits)
    session.keep(0, [0])
    session.rewind(0, 1)


@torch.inference_mode()
def time_passes(targets, prompt):
    contenders = {}
    for name, target in targets.items():
        session = target.open(1, len(prompt) + WIDTHS[-1])
        session.verify({0: Block.of(prompt)})
        session.keep(0, [0])
        contenders[name] = partial(one_pass, session)
    rows = []
    for width in WIDTHS:
        seconds, _ = interleave(contenders, [width] * ROUNDS)
        rows.append([width, *(f"{1000 * statistics.median(s):.1f}" for s in seconds.values())])
    print_table(["tokens verified", *(f"{name}, ms" for name in targets)], rows)


def check_methods(stock, runtime, prompt):
    """Random weights accept few drafts, so this shows a cycle's cost and not a speed-up."""
    methods = ("greedy", "drafter", "suffix", "frequency_hybrid")
    contenders = {
        name: partial(
            run_request,
            runtime,
            prompt,
            policy=make_policy(name, None),
            tenant=runtime.new_tenant(),
        )
        for name in methods
    }
    _, results = interleave(contenders, [64, 64])  # the first round captures the graphs
    last = {name: result_of(runs[-1]) for name, runs in results.items()}
    print_table(
        ["method", "ms/cycle"],
        [(name, f"{1000 * r.stats.seconds / r.stats.cycles:.1f}") for name, r in last.items()],
    )
    exactness = Exactness(stock, runtime.model, None)
    gap = exactness.check("of the benchmark", prompt, {n: r.token_ids for n, r in last.items()})
    print(f"Every token is within {gap:.3g} of the stock model's best (limit {exactness.margin}).")


def main(dtype: str = "float16", context: int = 1500, tiny: bool = False):
    device = pick_device("auto" if tiny else "cuda")
    config = Qwen3Config(**(TINY if tiny else QWEN3_8B), num_key_value_heads=8, head_dim=128)
    torch.manual_seed(0)
    with device:
        stock = AutoModelForCausalLM.from_config(config, dtype=DTYPES[dtype]).eval()
    model = Model(stock)
    if not isinstance(model.target, LeanTarget):
        raise HVDError("The fast path was refused; see the warning above.")
    lean = model.target.model
    if device.type != "cuda":
        model.target = FixedTarget(lean, lambda run: run)
    prompt = (torch.randint(config.vocab_size, (context // 2,)).tolist() * 2)[:context]

    print(f"Random weights, {dtype}, {len(prompt)} tokens of context, {machine(str(device))}")
    time_passes(
        {"stock": StockTarget(stock), "lean": LeanTarget(lean), "graphs": model.target}, prompt
    )
    with tempfile.TemporaryDirectory() as folder:
        runtime = Runtime(model, drafter=DraftSettings(model=str(random_head(stock, Path(folder)))))
    check_methods(stock, runtime, prompt)
    if model.target.capture is None:
        raise HVDError("A CUDA graph failed; see the warning above.")


if __name__ == "__main__":
    typer.run(command()(main))
