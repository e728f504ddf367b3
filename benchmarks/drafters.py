"""Counts the tokens per cycle of a bundle's drafter and of Token Recycling, at equal tree sizes.

python benchmarks/drafters.py artifacts/smollm2_135m_eagle3
"""

from collections import Counter
from pathlib import Path

import typer

from finished_run import FinishedRun
from hvd.base.commands import command
from hvd.drafters.kinds import find_drafter
from hvd.engine.methods import make_policy
from hvd.requests.results import result_of
from hvd_train.common.progress import progress
from hvd_train.evaluate.timing import run_request
from interleaving import print_table

TREES = [{"draft_tokens": 7, "depth": 3, "top_k": 3}, {"draft_tokens": 31, "depth": 8, "top_k": 4}]


def main(run: Path, prompts_per_workload: int = 5, max_new_tokens: int = 128):
    finished = FinishedRun(run)
    runtime, bundle, policy = (
        finished.runtime,
        finished.predictor.bundle,
        make_policy("drafter", None),
    )
    tenant, samples = runtime.new_tenant(), finished.samples("test", prompts_per_workload)

    rows = []
    for tree in TREES:
        for name, source in (("bundle's", bundle.drafter().model), ("Token Recycling", None)):
            settings = bundle.drafter().model_copy(update={**tree, "model": source})
            runtime.fallback = find_drafter(settings).load(runtime.model, finished.tokenizer)
            tokens, cycles = Counter(), Counter()
            with progress(name, len(samples)) as advance:
                for trace, prompt in samples:
                    result = result_of(run_request(runtime, prompt, max_new_tokens, policy, tenant))
                    for workload in ("all", trace.request.workload):
                        tokens[workload] += len(result.token_ids)
                        cycles[workload] += result.stats.cycles
                    advance(1)
            rates = (f"{tokens[workload] / cycles[workload]:.2f}" for workload in tokens)
            rows.append((name, tree["draft_tokens"], *rates))
    print(f"Tokens per cycle of {finished.name}, on {len(samples)} test prompts")
    print_table(["drafter", "draft tokens", *tokens], rows)


if __name__ == "__main__":
    typer.run(command()(main))
