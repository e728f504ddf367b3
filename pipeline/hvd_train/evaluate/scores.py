"""Sums the test requests' tallies into each method's figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hvd.allocation.paper_rule import PaperRule
from hvd.allocation.policy import Policy
from hvd.base.tree import DRAFT_SOURCES
from hvd_train.common.corpus import Trace
from hvd_train.simulation.cycles import Tally
from hvd_train.simulation.intervals import ratio
from hvd_train.simulation.loops import ends_in_loop, without_loops

_TIMED = ("tokens_per_s", "ms_per_cycle", "identical_to_greedy")

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Scored:
    """One request under every method."""

    trace: Trace
    tallies: Mapping[str, Tally]
    record: dict[str, Any] | None = None  # if it was timed

    @property
    def output(self) -> ArrayLike:
        return self.record["methods"]["greedy"]["token_ids"] if self.record else self.trace.output


def summarise(scored: Sequence[Scored], policies: Mapping[str, Policy]) -> Metrics:
    looping = [each for each in scored if ends_in_loop(each.output)]
    summary = {
        "prompts": len(scored),
        "looping_prompts": len(looping),
        "disturbed_prompts": sum(bool(it.record and it.record["disturbed"]) for it in scored),
        "methods": _by_method(without_loops(scored, lambda it: it.output), scored, policies),
    }
    return summary | ({"looping": _by_method(looping, looping, policies)} if looping else {})


def _by_method(
    some: Sequence[Scored], checked: Sequence[Scored], policies: Mapping[str, Policy]
) -> Metrics:
    totals = {name: Tally.total(each.tallies[name] for each in some) for name in some[0].tallies}
    runs = [each.record["methods"] for each in checked if each.record]
    methods, sessions = {}, [each.trace.request.group for each in some]
    plain = np.array([each.tallies["greedy"].cost for each in some])
    for name, tally in totals.items():
        same = sum(run[name]["token_ids"] == run["greedy"]["token_ids"] for run in runs)
        timed = tally.tokens / tally.cost, 1000 * tally.cost / tally.cycles, same / len(checked)
        longer = tally.tokens / totals["greedy"].tokens  # outputs may part in half precision
        rule = policies[name]
        is_hybrid = isinstance(rule, PaperRule) and rule.payoff and rule.drafter
        methods[name] = {
            **(dict(zip(_TIMED, timed, strict=True)) if runs else dict.fromkeys(_TIMED)),
            **ratio("speedup", longer * plain, [it.tallies[name].cost for it in some], sessions),
            "cycles_per_1k": 1000 * tally.cycles / tally.tokens,
            "mean_accepted": tally.tokens / tally.cycles - 1,
            "cache_share": tally.cache_cycles / tally.cycles,
            **{f"{it}_token_share": getattr(tally, it) / tally.tokens for it in DRAFT_SOURCES},
            "threshold": vars(rule)["threshold"] if is_hybrid else None,
        }
    return methods
