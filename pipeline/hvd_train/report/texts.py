"""The report's view of the text itself: prompts' structure (Figure 2), and sample outputs."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl

from hvd.cache.automaton import Ints
from hvd.cache.features import CLASS_NAMES, TokenClasses
from hvd_train.common.target import target_tokenizer
from hvd_train.report.run import Run

_REPEAT = 3  # tokens
_LAST_TOKENS = 4096
_SHOWN_PROMPT_TOKENS = 600


def structure(run: Run) -> pl.DataFrame:
    """Each prompt's, beside the share of its cycles in which the paper's rule took the cache."""
    classes = run.predictor.token_classes
    prompts = pl.DataFrame(
        {"id": name, "prompt_tokens": len(prompt), **_measure(prompt[-_LAST_TOKENS:], classes)}
        for name, prompt in run.prompts.items()
    )
    shares = run.tallies.filter(method="hvd_tau6").select("id", "workload", "cache_share")
    joined = shares.join(prompts, "id", maintain_order="left")
    return joined.select(pl.exclude("id", "cache_share"), "cache_share")


def _measure(prompt: Ints, classes: TokenClasses) -> dict[str, float]:
    tokens = prompt.tolist()
    runs = list(zip(*(tokens[first:] for first in range(_REPEAT)), strict=False))
    bits = classes.take(prompt, mode="clip")

    def share(*names: str) -> float:
        return float(np.mean(bits & sum(1 << CLASS_NAMES.index(name) for name in names) > 0))

    return {
        "repeated": (len(runs) - len(set(runs))) / max(1, len(runs)),
        "symbols": share("bracket", "delimiter"),
        "line_breaks": share("line_break"),
    }


@dataclass(frozen=True)
class Sample:
    workload: str
    prompt: str
    pieces: list[tuple[str, str]]  # of the output: a source, and its text


def samples(run: Run) -> list[Sample]:
    """Each workload's first prompts, whatever they gave."""
    if run.metrics["estimate"] or not run.config.report.samples_per_workload:
        return []
    tokenizer, taken, found = target_tokenizer(run.config.target), Counter[str](), []
    for request in (request for request in run.requests if request["id"] in run.prompts):
        taken[request["workload"]] += 1
        if taken[request["workload"]] <= run.config.report.samples_per_workload:
            prompt = run.prompts[request["id"]].tolist()
            cut = "[...] " if len(prompt) > _SHOWN_PROMPT_TOKENS else ""
            text = cut + tokenizer.decode(prompt[-_SHOWN_PROMPT_TOKENS:])
            pieces = colour_pieces(tokenizer, request["token_ids"], request["token_sources"])
            found.append(Sample(request["workload"], text, pieces))
    return sorted(found, key=lambda sample: list(taken).index(sample.workload))


def colour_pieces(tokenizer: Any, tokens: list[int], sources: list[str]) -> list[tuple[str, str]]:
    """A character that spans tokens goes to the source that completes it."""
    whole, pieces, shown, end = tokenizer.decode(tokens), [], 0, 0
    for source, same in groupby(sources):
        end += len(list(same))
        text = tokenizer.decode(tokens[:end])
        while not whole.startswith(text):
            text = text[:-1]
        if len(text) > shown:
            pieces.append((source, text[shown:]))
            shown = len(text)
    return pieces
