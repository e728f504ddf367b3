"""Times the cache's update and look-up, the features and the predictor, inside live decoding.

python benchmarks/overhead.py artifacts/smollm2_360m
"""

import statistics
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import typer

from hvd import Decoder
from hvd.cache.suffix_cache import Lookup
from hvd.commands import command
from hvd_train.corpus import read_traces, sample_traces


def drafting_microseconds(engine, policy, prompts, max_new_tokens):
    """Per cycle of live decoding, when the model's pass has emptied the processor's caches."""
    spent = [0.0]

    def timed(function):
        def call(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            spent[-1] += 1e6 * (time.perf_counter() - started)
            return result

        return call

    policy = replace(policy, payoff=timed(policy.payoff))
    with patch.multiple(
        Lookup, extend=timed(Lookup.extend), draft=property(timed(Lookup.draft.fget))
    ):
        for prompt in prompts:
            for _ in engine.decode(prompt, max_new_tokens, policy, remember=False):
                spent.append(0.0)
    return spent[:-1]


def main(run: Path, prompts_per_workload: int = 1, max_new_tokens: int = 128):
    decoder = Decoder.from_pretrained(run / "export")
    prompts = [ids for _, ids in sample_traces(read_traces(run), "test", prompts_per_workload)]
    drafting_microseconds(decoder._engine, decoder._policy, prompts[:1], 8)  # loads the kernels
    spent = drafting_microseconds(decoder._engine, decoder._policy, prompts, max_new_tokens)
    print(
        f"Over {len(spent)} cycles: mean {statistics.mean(spent):.0f} us, "
        f"median {statistics.median(spent):.0f} us"
    )


if __name__ == "__main__":
    typer.run(command()(main))
