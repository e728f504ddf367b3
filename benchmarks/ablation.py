"""Takes hvd_tree's parts away one at a time, in replay of the test traces at this machine's costs.

python benchmarks/ablation.py artifacts/smollm2_360m

These are estimates. Nothing is retrained, and the prompt's pass and the drafting are left out.
"""

from dataclasses import dataclass
from pathlib import Path

import typer

from finished_run import FinishedRun
from hvd.allocation.costs import PassCosts
from hvd.allocation.tree_allocator import TreeAllocator
from hvd.base.commands import command
from hvd.cache.successors import Successors
from hvd.cache.suffix_cache import SuffixCache
from hvd.engine.methods import make_policy
from hvd_train.simulation.cycles import Tally
from interleaving import print_table


@dataclass(frozen=True)
class FixedSize(TreeAllocator):
    """It believes so many draft tokens to be free, and no more."""

    size: int = 0

    def plan(self, contexts, propose, costs):
        believed = PassCosts(tokens=[self.size + 1, self.size + 2], costs=[1, 1e9])
        return super().plan(contexts, propose, lambda: believed)


def main(run: Path, prompts: int = 20):
    finished = FinishedRun(run)
    traces = [trace for trace, _ in finished.samples("test", prompts)]
    whole, runtime = make_policy("hvd_tree", finished.predictor), finished.runtime

    def replay(policy=whole, **changes):
        return Tally.total(finished.simulator(traces, **changes).run({0: policy}, traces)[0])

    empty = Successors.empty(runtime.model.vocabulary)
    tallies = {
        "hvd_tree": replay(),
        "chains only": replay(branches=False),
        **{
            f"always {n} draft tokens": replay(FixedSize(**vars(whole), size=n)) for n in (4, 7, 15)
        },
        "without the target's predictions in this request": replay(predictions={}),
        "without any of its predictions": replay(successors=empty, predictions={}),
        "without earlier outputs": replay(cache=SuffixCache(runtime.cache_settings)),
    }
    rows = [
        (name, f"{tally.tokens / tally.cycles:.2f}", f"{tallies['hvd_tree'].cost / tally.cost:.2f}")
        for name, tally in tallies.items()
    ]
    print_table(["variant", "tokens/cycle", "speed"], rows)


if __name__ == "__main__":
    typer.run(command()(main))
