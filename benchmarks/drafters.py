"""Counts the tokens per cycle of a bundle's drafter and of Token Recycling, at equal tree sizes.

python benchmarks/drafters.py artifacts/smollm2_135m_eagle3
"""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import typer

from hvd import Predictor
from hvd.commands import command
from hvd.decoder import build_engine, run_request
from hvd.drafters.select import make_drafter
from hvd.loading import load_model, load_tokenizer
from hvd.models import Model
from hvd.policies import make_policy
from hvd_train.corpus import read_traces, sample_traces
from hvd_train.progress import progress
from interleaving import print_table

TREES = [{"draft_tokens": 7, "depth": 3, "top_k": 3}, {"draft_tokens": 31, "depth": 8, "top_k": 4}]


def main(run: Path, prompts_per_workload: int = 5, max_new_tokens: int = 128):
    predictor = Predictor.load(run / "export")
    bundle, target = predictor.bundle, predictor.bundle.manifest.target
    model = Model(load_model(target.model, target.dtype, revision=target.revision))
    tokenizer = load_tokenizer(target.model, target.revision)
    engine, policy = build_engine(model, tokenizer, predictor), make_policy("drafter", None)
    table = bundle.warm_cache(model.vocabulary).successors
    samples = sample_traces(read_traces(run), "test", prompts_per_workload)

    rows = []
    for tree in TREES:
        for name, source in (("bundle's", bundle.drafter().model), ("Token Recycling", None)):
            settings = bundle.drafter().model_copy(update={**tree, "model": source})
            drafting = replace(engine, drafter=make_drafter(settings, model, tokenizer, table))
            tokens, cycles = Counter(), Counter()
            with progress(name, len(samples)) as advance:
                for trace, prompt in samples:
                    result = run_request(drafting, prompt, max_new_tokens, policy, remember=False)
                    for workload in ("all", trace.request.workload):
                        tokens[workload] += len(result.token_ids)
                        cycles[workload] += result.stats.cycles
                    advance(1)
            rates = (f"{tokens[workload] / cycles[workload]:.2f}" for workload in tokens)
            rows.append((name, tree["draft_tokens"], *rates))
    print(f"Tokens per cycle of {target.model}, on {len(samples)} test prompts")
    print_table(["drafter", "draft tokens", *tokens], rows)


if __name__ == "__main__":
    typer.run(command()(main))
