"""Leaves out hvd_tree's sources one at a time, in replay of the test traces.

python benchmarks/ablation.py artifacts/smollm2_135m_eagle3

These are estimates. Nothing is retrained, and the prompt's pass is left out. A model drafter is
free at the GPU-like costs, so that its column shows what its offers are worth.
"""

from dataclasses import replace
from pathlib import Path

import typer

from finished_run import FinishedRun
from hvd.allocation.costs import PassCosts
from hvd.base.commands import command
from hvd.cache.retrieval.store import KeyedTokens
from hvd.cache.successors import Successors
from hvd.cache.suffix_cache import SuffixCache
from hvd.engine.methods import make_policy
from hvd_train.common.config import ASSUMED_COSTS
from hvd_train.simulation.cycles import Tally
from hvd_train.simulation.drafts import NO_FALLBACK, recorded_fallback
from hvd_train.simulation.loops import without_loops
from interleaving import print_table


def variants(runtime, whole):
    """Changes to the simulator, by name."""
    warm, empty = whole.warm, Successors.empty(runtime.model.vocabulary)
    forgetful = replace(warm, states=KeyedTokens.joined())
    return {
        "all sources": {},
        **({"no model drafter": {"fallback": NO_FALLBACK}} if whole.fallback.is_model else {}),
        **({"no text model": {"warm": replace(warm, text_model=None)}} if warm.text_model else {}),
        "no retrieval": {"states": {}},
        "no predictions of the target": {
            "warm": replace(warm, successors=empty),
            "predictions": {},
        },
        "no index of earlier outputs": {"cache": SuffixCache(runtime.cache_settings)},
        "no earlier outputs at all": {
            "cache": SuffixCache(runtime.cache_settings),
            "warm": forgetful,
        },
        "chains only": {"branches": False},
    }


def main(run: Path, prompts: int = 20):
    finished = FinishedRun(run)
    samples = [trace for trace, _ in finished.samples("test", prompts)]
    traces, runtime = without_loops(samples, lambda trace: trace.output), finished.runtime
    here, policy = finished.simulator(traces), make_policy("hvd_tree", finished.predictor)
    if drafter := runtime.drafter("model"):
        found = recorded_fallback(runtime.model, drafter, here.warm.successors, traces)
        here = replace(here, fallback=found)
    wide = replace(
        here,
        costs=PassCosts.linear(ASSUMED_COSTS.token),
        fallback=here.fallback._replace(cost=0),
        warm=replace(here.warm, drafter_savings=None),
    )
    columns = []
    for whole in (here, wide):
        tallies = {
            name: Tally.total(replace(whole, **changes).run({0: policy}, traces)[0])
            for name, changes in variants(runtime, whole).items()
        }
        columns.append([f"{it.tokens / it.cycles:.2f}" for it in tallies.values()])
        columns.append([f"{tallies['all sources'].cost / it.cost:.3f}" for it in tallies.values()])
    print(f"{finished}; {len(traces)} prompts")
    titles = ["variant", "tokens/cycle here", "speed here", "tokens/cycle, GPU-like", "speed there"]
    print_table(titles, zip(tallies, *columns, strict=True))


if __name__ == "__main__":
    typer.run(command()(main))
