"""Gives each of our other methods its best fallback, draft sizes and threshold.

They are chosen by replaying the validation traces at this machine's costs.
"""

import statistics
from dataclasses import replace
from itertools import product

import torch

from hvd.allocation.measured_costs import pass_costs
from hvd.base.settings import PAPER_THRESHOLD
from hvd.bundle.manifest import WEIGHTS
from hvd.cache.suffix_cache import SuffixCache
from hvd.drafters.draft_session import DraftModelSession
from hvd.drafters.recycling import TokenRecycling
from hvd.native.logits import best_tokens
from hvd_train.common.corpus import read_predictions
from hvd_train.export.tuning import THRESHOLDS
from hvd_train.training.network import FeatureNetwork

CACHE_LIMITS = [
    {"max_draft_tokens": most, "factor": factor, "offset": offset}
    for most in (4, 7, 11, 17, 64)
    for factor, offset in ((1, 0), (1, 2), (2, 0))
]
TREE_SIZES = (2, 3, 4, 5, 7, 11, 31, 63)
CHAIN_LENGTHS = (1, 2, 3, 5)
CHOICES = {
    "drafter": [0],
    "suffix": [0],
    "frequency_hybrid": THRESHOLDS,
    "hvd": THRESHOLDS,
    "hvd_tau6": [PAPER_THRESHOLD],
}


def recycling_fallbacks(run, samples, table):
    """Traces hold the target's predictions, so this needs no pass of it."""
    known = read_predictions(run.folder, {trace.request.id for trace, _ in samples})
    offers = {size: [Offers() for _ in samples] for size in TREE_SIZES}
    for number, (trace, prompt) in enumerate(samples):
        output, own = trace.output.tolist(), {}
        for at, root in enumerate([prompt[-1], *output[:-1]]):
            tree = TokenRecycling(TREE_SIZES[-1]).grow(root, len(output), table, own)
            path = tree.path_along(output[at:])
            for size in TREE_SIZES:  # a smaller tree is the start of a larger one
                offers[size][number].drafted.append(min(size, len(tree) - 1))
                offers[size][number].accepted.append(sum(node <= size for node in path[1:]))
            own[root] = tuple(part[at].tolist() for part in known[trace.request.id])
    return [({"draft_tokens": size}, offers[size], 0, 0) for size in TREE_SIZES]


@torch.inference_mode()
def small_model_fallbacks(run, samples, name):
    small = load_small_model(name, run.engine.model, run.tokenizer)
    costs, streaks = pass_costs(small), []
    for trace, prompt in samples:
        output, session = trace.output.tolist(), DraftModelSession(small, small.vocabulary, 1)
        guesses = best_tokens(session.read({0: session.catch_up(0, prompt, output[:-1])})[0])
        hits = [guess == token for guess, token in zip(guesses, output, strict=True)] + [False]
        streaks.append([hits.index(False, at) - at for at in range(len(output))])
    return [
        (
            {"model": name, "draft_tokens": most},
            [Offers([most] * len(runs), [min(most, hit) for hit in runs]) for runs in streaks],
            most * costs.by_size[0],
            costs.per_prompt_token,
        )
        for most in CHAIN_LENGTHS
    ]


def bundle_fallbacks(run, samples, table):
    """The bundle's own model drafter, if it has one."""
    settings, model = run.predictor.bundle.drafter(), run.engine.model
    if not settings.model:
        return []
    drafter = make_drafter(settings, model, run.tokenizer)
    found = [drafter_offers(model, drafter, table, ids, t.output.tolist()) for t, ids in samples]
    seconds = statistics.median(took for _, times in found for took in times)
    return [(settings.model_dump(), [offers for offers, _ in found], seconds, 0)]


def best_settings(run, samples, warm, model_fallbacks):
    """By method. A fallback is its settings, offers, and costs per proposal and prompt token."""
    predictor, engine = run.predictor, run.engine
    network = FeatureNetwork.load(predictor.bundle.check(WEIGHTS))
    fallbacks = [*recycling_fallbacks(run, samples, warm.successors), *model_fallbacks]
    passes = engine.costs.at(statistics.median(len(prompt) for _, prompt in samples)).tolist()
    workloads, best = {}, {}
    for number, (trace, _) in enumerate(samples):
        workloads.setdefault(trace.request.workload, []).append(number)
    for limits in CACHE_LIMITS:
        cache = SuffixCache(engine.cache_settings.model_copy(update=limits), warm.outputs)
        bare = []
        for trace, prompt in samples:
            with cache.trial(prompt) as lookup:
                replayed = lookup.replay(trace.output, predictor.token_classes)
            bare.append(make_course(trace.request.workload, *replayed, network, Offers()))
        for (fallback, offers, proposal, reading), name in product(fallbacks, CHOICES):
            courses = [replace(c, fallback=o) for c, o in zip(bare, offers, strict=True)]
            costs = CostModel(range(len(passes)), passes, proposal)
            per_token = engine.costs.per_prompt_token + reading * (name != "suffix")
            for threshold in CHOICES[name]:
                method = name.removesuffix("_tau6")
                seconds = statistics.geometric_mean(
                    simulate([courses[n] for n in numbers], method, threshold, costs).cost
                    + per_token * sum(len(samples[n][1]) for n in numbers)
                    for numbers in workloads.values()
                )
                if name not in best or seconds < best[name]["seconds"]:
                    found = {"cache": limits, "fallback": fallback, "threshold": threshold}
                    best[name] = {**found, "seconds": seconds}
    return best
