"""Takes hvd_tree's parts away one at a time, in replay of the test traces at this machine's costs.

python benchmarks/ablation.py artifacts/smollm2_360m

These are estimates. Nothing is retrained, and the prompt's pass and the drafting are left out.
"""

from dataclasses import replace
from pathlib import Path

import typer

from finished_run import FinishedRun
from hvd.allocation.costs import PassCosts
from hvd.base.commands import command
from hvd.cache.sources import CandidateSources
from hvd.cache.successors import Successors
from hvd.cache.suffix_cache import SuffixCache
from hvd_train.common.corpus import read_predictions
from hvd_train.simulation.cycles import Tally
from interleaving import print_table


class FixedSize:
    """An allocator that believes so many draft tokens to be free."""

    def __init__(self, allocator, size):
        self.costs = allocator.costs
        self.plan = replace(allocator, costs=PassCosts(by_size=[1] * (size + 1))).plan


def main(run: Path, prompts: int = 20):
    finished = FinishedRun(run)
    engine, samples = finished.engine, finished.samples("test", prompts)
    known = read_predictions(run, {trace.request.id for trace, _ in samples})
    whole = finished.predictor.allocator(engine.costs)
    empty = Successors.empty(engine.model.vocabulary)

    def replay(
        allocator=whole, outputs=engine.warm.outputs, table=engine.warm.successors, own=known
    ):
        cache, tallies = SuffixCache(engine.cache_settings, outputs), []
        for trace, prompt in samples:
            with cache.trial(prompt) as lookup:
                sources = CandidateSources(lookup, table, whole.token_classes)
                predictions = own.get(trace.request.id)
                tallies.append(simulate_tree(allocator, sources, trace.output, predictions))
        return Tally.total(tallies)

    tallies = {
        "hvd_tree": replay(),
        "chains only": replay(replace(whole, branches=False)),
        **{f"always {size} draft tokens": replay(FixedSize(whole, size)) for size in (4, 7, 15)},
        "without the target's predictions in this request": replay(own={}),
        "without any of its predictions": replay(table=empty, own={}),
        "without earlier outputs": replay(outputs=[]),
    }
    rows = [
        (name, f"{tally.tokens / tally.cycles:.2f}", f"{tallies['hvd_tree'].cost / tally.cost:.2f}")
        for name, tally in tallies.items()
    ]
    print_table(["variant", "tokens/cycle", "speed"], rows)


if __name__ == "__main__":
    typer.run(command()(main))
