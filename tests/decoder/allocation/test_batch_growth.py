import random

import numpy as np
import pytest

from hvd.allocation import batch_growth
from hvd.allocation.costs import PassCosts
from hvd.allocation.outcomes import ACCEPTED, DRAFTED, PREDICTED, Ledger, Outcome
from hvd.base.settings import CacheSettings
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.successors import Successors
from hvd.engine.methods import make_policy
from hvd.engine.tenant import Tenant
from hvd_train.replay.paths import PathReader
from naive_cache import repetitive
from tiny import VOCABULARY

FREE = PassCosts.linear(0)


@pytest.fixture
def batch(predictor):
    policy, rng = make_policy("hvd_tree", predictor), random.Random(0)
    tenant = Tenant(CacheSettings(), predictor.bundle.warm_cache(VOCABULARY))
    prompts = (repetitive(rng, 50, 8) for _ in range(24))
    return policy, {
        row: tenant.open(policy, it, 60, most_nodes=12) for row, it in enumerate(prompts)
    }


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_gets_the_trees_that_its_requests_get_alone(batch, threads, monkeypatch):
    policy, contexts = batch
    alone = {row: policy.plan({row: it}, None, lambda: FREE)[row] for row, it in contexts.items()}
    monkeypatch.setattr(batch_growth, "native_threads", lambda: threads)
    assert policy.plan(contexts, None, lambda: FREE) == alone
    assert {len(tree) for tree in alone.values()} == {12}


def test_the_ledger_counts_only_what_was_verified(batch):
    policy, contexts = batch
    trees, ledger = policy.plan(contexts, None, lambda: FREE), Ledger()
    ledger.commit(
        [Outcome(it, [trees[row].tokens[1], 99], 2, 5, 0) for row, it in contexts.items()], None
    )
    counts = ledger.counts.sum((0, 1))
    assert (counts[DRAFTED], counts[ACCEPTED]) == (4 * 24, 24)
    assert counts[PREDICTED] == pytest.approx(sum(sum(it.chances[1:5]) for it in trees.values()))
    assert {(it.root, it.length, len(it.lookup.output)) for it in contexts.values()} == {
        (99, 52, 2)
    }


def test_indexes_grow_in_the_middle_of_a_batch(batch):
    policy, contexts = batch
    new = {row: np.random.default_rng(row).integers(0, 200, 700).tolist() for row in contexts}
    Ledger().commit([Outcome(it, new[row], 1, 1, 0) for row, it in contexts.items()], None)
    for row, context in contexts.items():
        Ledger().commit([Outcome(context, new[row][:30], 1, 1, 0)], None)
        context.max_length = context.length + 2
        assert policy.plan({0: context}, None, lambda: FREE)[0].child(0, new[row][30])


def test_a_request_survives_any_number_of_splits_of_its_match(predictor):
    policy, run = make_policy("hvd_tree", predictor), list(range(5, 105)) * 6
    tenant = Tenant(CacheSettings(), WarmCache([np.int32([*run, 1])], Successors.empty(VOCABULARY)))
    waiting = tenant.open(policy, [2], 2000)
    Ledger().commit([Outcome(waiting, run, 1, 1, 0)], None)
    for start in range(1, 500):
        tenant.cache.remember([200 + start % 50, *run[start:], 1])
    features = PathReader()(waiting.sources, [1])[0]
    assert features[:, CANDIDATE_FEATURES.index("global_match")].max() == 64
