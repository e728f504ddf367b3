import random

import numpy as np
import pyarrow as pa

from hvd.allocation.costs import PassCosts
from hvd.allocation.paper_rule import PaperRule
from hvd.base.settings import CacheSettings
from hvd.base.tree import Tree
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.suffix_cache import SuffixCache
from hvd_train.common.corpus import PromptRow, Trace
from hvd_train.replay import states as replay
from hvd_train.replay.states import plan_shards, replay_shard, replay_traces
from hvd_train.simulation.cycles import Simulator, Tally
from hvd_train.simulation.drafts import Fallback
from hvd_train.training import dataset as states
from hvd_train.training.dataset import States

CLASSES = np.zeros(1, np.uint8)


def trace(name, output, split="train", prompt=(1,), turn=0, shared=0, was_cut=False):
    ids = np.array(prompt, np.int32)
    request = PromptRow(f"{name}/{turn}", "w", split, name, name, turn, None, shared, ids, ids[:0])
    return Trace(request, np.array(output, np.int32), was_cut)


def labels(traces):
    shards = plan_shards(traces, 3, 10_000)
    tables = [replay_shard(shard, CacheSettings(), CLASSES) for shard in shards]
    return pa.concat_tables(tables).sort_by([("id", "ascending"), ("position", "ascending")])


def test_a_trace_never_meets_itself_or_a_held_out_one():
    unique = [trace(f"u{n}", range(100 * n + 2, 100 * n + 50)) for n in range(9)]
    twins = [trace(split, range(5000, 5050), split) for split in ("train", "validation", "test")]
    rows = labels(unique + twins).to_pylist()
    assert {row["split"] for row in rows if row["accepted_length"]} == {"validation", "test"}


def test_labels_depend_on_neither_order_nor_sharding(monkeypatch):
    rng = random.Random(0)
    traces = [trace(f"t{n}", rng.choices(range(4), k=40)) for n in range(30)]
    expected = labels(traces)
    monkeypatch.setattr(replay, "STATES_PER_SHARD", 50)
    assert labels(traces[::-1]).equals(expected)


def test_turns_replay_as_their_whole_prompts_do():
    rng = random.Random(0)
    prompt, turns, alone = [], [], []
    for turn, dropped in enumerate([0, 0, 3, 0, 70, 1]):
        shared = len(prompt) - dropped
        prompt = prompt[:shared] + rng.choices(range(4), k=30)
        output = rng.choices(range(4), k=30)
        turns.append(trace("c", output, prompt=prompt[shared:], turn=turn, shared=shared))
        alone.append(trace(f"a{turn}", output, prompt=prompt))
    cache = SuffixCache(CacheSettings())
    np.testing.assert_equal(*(list(replay_traces(cache, t, CLASSES)) for t in (turns, alone)))


def test_a_draft_past_the_length_limit_is_marked():
    copy = {"output": range(5, 15), "prompt": [*range(30), *range(5)]}
    cut, ended = (labels([trace("t", was_cut=was_cut, **copy)]) for was_cut in (True, False))
    assert cut["cut_short"].to_pylist() == [False] * 3 + [True] * 7
    assert not any(ended["cut_short"].to_pylist())


def test_streamed_batches_hold_each_state_once(finished, monkeypatch):
    def rows(batches):
        return sorted(row for features, _ in batches for row in features.tolist())

    whole = rows(States(finished.output / "replay", "train").blocks())
    monkeypatch.setattr(states, "_ROW_GROUPS_IN_MEMORY", 2)
    streamed = States(finished.output / "replay", "train")
    assert len(list(streamed.blocks())) == 2
    assert rows(streamed.batches(100, np.random.default_rng(0))) == whole


def test_simulation_counts_cycles_and_prices_drafts_of_any_length():
    settings = CacheSettings(max_depth=256, max_draft_tokens=100)
    copy = trace("t", [*range(100, 201), 7, 8], prompt=[*range(201), 240, *range(100)])
    fallback = Fallback(lambda trace, at, root: Tree.chain(root, [7, 9], "drafter"), cost=0.5)
    simulator = Simulator(
        SuffixCache(settings), WarmCache.empty(8), PassCosts.linear(0.25), fallback
    )
    rule = PaperRule(lambda lookup: lookup.draft[0] == 100, 1, drafter="fallback")
    cost = (1 + 0.25 * 100) + (1 + 0.25 * 2 + 0.5)
    assert simulator.run({"rule": rule}, [copy])["rule"] == [
        Tally(103, cycles=2, cache_cycles=1, cost=cost, cache=100, drafter=1, drafted=102)
    ]
