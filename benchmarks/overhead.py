"""Times the drafting of hvd and hvd_tree inside live decoding, and checks hvd_tree's calibration.

python benchmarks/overhead.py artifacts/smollm2_360m

Live, the model's pass has emptied the processor's caches, so a tight loop would flatter both.
"""

import statistics
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import typer

from finished_run import FinishedRun
from hvd.allocation.outcomes import Ledger
from hvd.base.commands import command
from hvd.engine.loop import Engine
from hvd.engine.methods import make_policy
from hvd.requests.request import Request

BINS = 10


def drafting_seconds(runtime, policy, prompts, max_new_tokens):
    """For each cycle but a prompt's own: the seconds spent on drafting and in all, and itself."""
    spent, cycles = [0.0], []

    def timed(function):
        def call(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            spent[0] += time.perf_counter() - started
            return result

        return call

    with ExitStack() as patches:
        for owner, name in ((Ledger, "commit"), (type(policy), "plan")):
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        for prompt in prompts:
            started = None
            engine = Engine(runtime, policy, runtime.new_tenant())
            engine.add(
                request := Request(list(prompt), runtime.model.rules_for(prompt, max_new_tokens))
            )
            while engine.step():
                if started:
                    cycles.append((spent[0], time.perf_counter() - started, request.cycles[-1]))
                spent[0], started = 0.0, time.perf_counter()
    return zip(*cycles, strict=True)


def calibration_error(verified):
    """Expected calibration error over the draft tokens whose parent was accepted."""
    predicted, accepted = np.array(
        [
            (tree.chances[node] / tree.chances[parent], node in path)
            for tree, path in verified
            for node, parent in enumerate(tree.parents)
            if parent in path
        ]
    ).T
    bins = np.minimum(predicted * BINS, BINS - 1).astype(int)
    return np.abs(np.bincount(bins, predicted - accepted)).sum() / len(bins), len(bins)


def main(run: Path, prompts_per_workload: int = 3, max_new_tokens: int = 128):
    finished = FinishedRun(run)
    runtime, predictor = finished.runtime, finished.predictor
    prompts = [ids for _, ids in finished.samples("test", prompts_per_workload)]
    for method in ("hvd", "hvd_tree"):
        policy = make_policy(method, predictor)
        drafting_seconds(runtime, policy, prompts[:1], max_new_tokens)  # loads the kernels
        drafting, whole, cycles = drafting_seconds(runtime, policy, prompts, max_new_tokens)
        print(
            f"{method}, over {len(whole)} cycles: mean {1e6 * statistics.mean(drafting):.0f} us, "
            f"median {1e6 * statistics.median(drafting):.0f} us, "
            f"{sum(drafting) / sum(whole):.1%} of the time"
        )
    verified = [(cycle.tree, cycle.path) for cycle in cycles]
    print("hvd_tree's calibration error: {:.3f} on {} tokens".format(*calibration_error(verified)))


if __name__ == "__main__":
    typer.run(command()(main))
