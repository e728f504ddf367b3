import json
import random

import numpy as np
import polars as pl
import pytest

from hvd import Decoder, HVDError, Predictor
from hvd.allocation import measured_costs as costs
from hvd.allocation.calibrator import SIGNAL
from hvd.allocation.context import DraftContext, LearnedState
from hvd.allocation.costs import PassCosts
from hvd.allocation.drafter_budget import DrafterBudget
from hvd.allocation.measured_costs import pass_costs
from hvd.allocation.outcomes import Ledger, Outcome
from hvd.base.constants import LARGEST_TREE
from hvd.base.settings import CacheSettings
from hvd.base.tree import Tree
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.sources import CandidateSources, note_confidence
from hvd.cache.successors import Successors, blend_into_row
from hvd.cache.suffix_cache import SuffixCache
from hvd.engine.methods import make_policy
from hvd.targets.model import Model
from hvd_train.common.corpus import read_traces, sample_traces
from hvd_train.replay.paths import PathReader, candidate_rows
from naive_cache import CLASSES, repetitive
from runs import edit_manifest, hvd_train, metrics_of, run_torchscript
from scripted import scripted
from tiny import VOCABULARY, stock_greedy, tiny_model

FREE = PassCosts.linear(0)


@pytest.fixture
def states(finished, predictor):
    """Gives the context at every fifth position of some test traces."""
    warm = predictor.bundle.warm_cache(VOCABULARY)
    cache = SuffixCache(CacheSettings(), warm.outputs)

    def each(branches=True, depth=LARGEST_TREE):
        learned = LearnedState(warm.successors)
        for trace, prompt in sample_traces(read_traces(finished.output), "test", 3):
            with cache.trial(prompt) as lookup:
                context = DraftContext(prompt[-1], len(prompt), 0, learned, lookup, False, branches)
                make_policy("hvd_tree", predictor).begin(context)
                for first in range(0, len(trace.output), 5):
                    context.max_length = context.length + depth + 1
                    yield context
                    new = trace.output[first : first + 5].tolist()
                    Ledger().commit([Outcome(context, new, 1, 1, 0)], None)

    return each


@pytest.fixture
def grow(predictor):
    policy = make_policy("hvd_tree", predictor)
    return lambda context, costs=FREE, ask=None: policy.plan({0: context}, ask, lambda: costs)[0]


def rows_of(prompt, output):
    with SuffixCache(CacheSettings(), [[1, 2, 3, 4, 1, 2, 5]]).trial(prompt) as lookup:
        sources = CandidateSources(lookup, Successors.empty(8), CLASSES)
        rows = candidate_rows(sources, np.array(output, np.int32), None, np.random.default_rng(0))
        return [np.concatenate(part) for part in zip(*rows, strict=True)]


@pytest.mark.parametrize("seed", range(10))
def test_a_candidates_features_know_nothing_of_its_label(seed):
    rng = random.Random(seed)
    prompt = repetitive(rng, 60, 8)
    output, cut = repetitive(rng, 50, 8, prompt), rng.randrange(50)
    changed = output[:cut] + [(token + 1) % 8 for token in output[cut:]]
    position = CANDIDATE_FEATURES.index("generated_length")
    ours, theirs = (rows_of(prompt, tokens)[0] for tokens in (output, changed))
    np.testing.assert_equal(ours[ours[:, position] <= cut], theirs[theirs[:, position] <= cut])
    assert not np.array_equal(ours, theirs)


def test_a_copy_resumes_after_an_edit():
    source = [0, 1, 2, 3, 4, 5, 6]
    features, accepted = rows_of([7, *source], [*source[:5], 7, 7, *source[5:]])
    named = pl.DataFrame(features[accepted], list(CANDIDATE_FEATURES), orient="row")
    after_the_edit = named.filter(generated_length=7).row(0, named=True)
    assert (after_the_edit["resumes"], after_the_edit["since_copy"]) == (1, 2)


def test_growth_weighs_the_rows_that_replay_writes(states, grow, predictor):
    compared = 0
    for context in states(branches=False, depth=6):
        tree = grow(context)
        features, on_path, covered = PathReader()(context.sources, tree.tokens[1:])
        assert covered == len(tree) - 1
        odds = np.exp(predictor.acceptance(features).astype(float))
        hazards, depths = odds / (1 + odds), features[:, CANDIDATE_FEATURES.index("depth")]
        hazards /= np.maximum(1, np.bincount(depths.astype(int), hazards))[depths.astype(int)]
        assert tree.chances[1:] == pytest.approx(np.cumprod(hazards[on_path].clip(0.001, 0.999)))
        compared += covered
    assert compared > 50


def test_a_tree_has_the_size_that_gives_most_tokens_for_its_cost(states, grow):
    by_size = [1 + 0.4 * (size // 6) + 0.01 * size for size in range(LARGEST_TREE)]
    steps, sizes = PassCosts(tokens=range(1, LARGEST_TREE + 1), costs=by_size), set()
    for context in states():
        whole, tree = grow(context), grow(context, steps)
        rates = np.cumsum(whole.chances) / by_size[: len(whole)]
        own = np.cumsum(tree.chances) / by_size[: len(tree)]
        assert own.argmax() == len(tree) - 1
        assert own[-1] == pytest.approx(rates.max(), rel=0.02)  # not every node is expanded
        assert sorted(whole.chances, reverse=True) == list(whole.chances)
        assert len(set(zip(whole.parents, whole.tokens, strict=True))) == len(whole)
        sizes.add(len(tree))
    assert len(sizes) > 1


def test_nothing_is_drafted_where_nothing_pays(states, grow):
    assert {len(grow(context, PassCosts.linear(1.01))) for context in states()} == {1}


def test_a_tree_keeps_to_its_depth_and_to_a_chain(states, grow):
    assert max(max(grow(context).depths) for context in states(depth=3)) == 3
    assert all(tree.first_chain() is tree for tree in map(grow, states(branches=False)))


def test_confidence_is_that_of_the_token_that_was_chosen():
    predictions = np.int32([4, 5, 6]), np.float32([0.5, 0.25, 0.125])
    for chosen, percent in ((4, 50), (5, 25), (7, 12.5)):
        with SuffixCache(CacheSettings()).trial([4, 1, 5, 1, 7, 1]) as lookup:
            sources = CandidateSources(lookup, Successors.empty(8), CLASSES)
            lookup.extend([chosen])
            note_confidence(sources.address, chosen, *predictions)
            features = PathReader()(sources, [1])[0]
        assert set(features[:, CANDIDATE_FEATURES.index("confidence")]) == {percent}


def test_the_decoder_corrects_chances_for_sampled_requests_apart(predictor, cheap_drafts):
    decoder = Decoder(tiny_model(initializer_range=0.05), predictor=predictor, method="hvd_tree")
    decoder.generate([3, 1, 4], 300, temperature=2.0, seed=0)
    calibrators, chain = decoder._tenant.learned.calibrators, Tree.chain(0, [1], "cache", [0.3])
    greedy, sampled = (calibrators[kind].apply(chain).chances[1] for kind in (False, True))
    assert greedy == pytest.approx(0.3)
    assert sampled < 0.2


@pytest.mark.parametrize("knows", [True, False])
def test_a_model_drafter_is_trusted_as_far_as_it_is_right(predictor, knows, cheap_drafts):
    model, prompt = tiny_model(seed=5), [3, 1, 4]  # a model that the bundle knows nothing of
    expected = stock_greedy(model, prompt, 150)
    alone = Decoder(model, predictor=predictor, method="hvd_tree")
    script = expected if knows else [(token + 1) % VOCABULARY for token in expected]
    guided = scripted(model, prompt, script, predictor=predictor, method="hvd_tree")

    def trust(decoder):
        return decoder._tenant.learned.calibrators[False].weights[SIGNAL.drafted]

    result = guided.generate(prompt, 150)
    assert result.token_ids == expected
    by_source = result.stats.accepted_by_source
    assert sum(by_source.values()) == result.stats.accepted
    assert (by_source["drafter"] > 30) == knows
    assert np.sign(trust(guided) - trust(guided.fork())) == (1 if knows else -1)
    assert (result.stats.cycles < 0.5 * alone.generate(prompt, 150).stats.cycles) == knows


@pytest.mark.parametrize(("cost", "least", "most"), [(0.1, 0.9, 1), (30.0, 0.001, 0.1)])
def test_a_drafter_is_asked_only_while_it_repays_its_time(states, grow, cost, least, most):
    asked = cycles = 0
    for context in states():
        context.calibrator.weights[SIGNAL.guided_bias :] = -9, 0, 18, 0, 0

        def propose(rows, root=context.root):
            nonlocal asked
            asked += 1
            return {0: Tree.chain(root, [1] * 20, "drafter", [0.9] * 20)}, cost

        for _ in range(5):
            grow(context, PassCosts.linear(0.02), propose)
            cycles += 1
    assert least <= asked / cycles <= most


def test_a_drafter_that_lost_time_on_validation_is_only_tried_until_it_pays():
    budget, asked = DrafterBudget(np.array([0.5, -0.5, -0.5, -0.5, -0.5, -0.5])), []
    assert budget.affords(1.0)
    for cycle in range(3000):
        if budget.affords(2.0):
            asked.append(cycle)
            budget.book(2.0, -0.5 if cycle < 1000 else 2.0)
    assert asked[0] > 100
    assert 0.5 * sum(cycle < 1000 for cycle in asked) <= 0.003 * 1000
    assert asked[-100:] == list(range(2900, 3000))


def test_replay_meets_cold_caches_and_traces_without_the_targets_help(finished):
    rows = pl.read_parquet(list(finished.output.glob("replay/candidates/train*")))
    later = rows.filter(pl.col("generated_length") > 20)
    is_cold = (later["lasting_top_probability"] == 0) & (later["confidence"] > 0)
    is_bare = (later["depth"] == 0) & (later["confidence"] == 0)
    assert is_cold.mean() > 0.02
    assert is_bare.mean() > 0.01  # half as many conversations are bare as are cold
    assert later.filter(is_bare)["neighbours"].max() == 0
    assert later.filter(~is_bare)["neighbours"].max() == 16


def test_predictions_blend_and_a_rejected_row_only_fills_a_gap():
    table = Successors.empty(4)
    tokens, weights = np.array([1, 1, 1, 2], np.int32), np.array([0.5, 0.5, 0, 0], np.float32)
    ids = np.array([[3, 0], [2, 3], [1, 0], [1, 0]], np.int32)
    for token, new, weight in zip(tokens, ids, weights, strict=True):
        row = table.ids[token], table.probabilities[token]
        blend_into_row(*row, new, np.float32([0.75, 0.25]), weight)
    known = [{i: p for i, p in zip(*row, strict=True) if p} for row in zip(*table, strict=True)]
    assert known == [{}, {3: 0.5, 0: 0.125, 2: 0.375}, {1: 0.75, 0: 0.25}, {}]


def test_costs_are_measured_once_for_a_model_and_again_if_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    measured, measure = [], costs.measure_costs
    monkeypatch.setattr(costs, "measure_costs", lambda model: measured.append(1) or measure(model))
    model = Model(tiny_model())
    first = pass_costs(model)
    assert pass_costs(model) == first
    assert len(measured) == 1
    assert first.costs == sorted(first.costs)
    (kept,) = (tmp_path / "hvd" / "costs").iterdir()
    kept.write_text("{")
    pass_costs(model)
    pass_costs(Model(tiny_model(num_hidden_layers=3)))
    assert len(measured) == 3


def test_costs_need_neither_a_writable_folder_nor_a_long_context(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    timed = pass_costs(Model(tiny_model("gpt2", max_position_embeddings=30))).tokens
    assert max(tokens for tokens in timed if tokens <= LARGEST_TREE) == 12


def test_bare_torchscript_gives_the_decoders_chances(finished, predictor, tmp_path):
    rows = pl.read_parquet(finished.output / "replay" / "candidates" / "validation.parquet")
    features = rows.select(CANDIDATE_FEATURES).to_numpy(order="c")[::9].copy()
    theirs = run_torchscript(finished.bundle / "acceptance.pt", features, tmp_path)
    odds = np.exp(predictor.acceptance(features).astype(float))
    assert odds / (1 + odds) == pytest.approx(theirs, abs=1e-4)
    accepted = rows["accepted"].to_numpy()[::9]
    assert np.mean(theirs, where=accepted) > 2 * np.mean(theirs, where=~accepted)


def test_the_bundle_defaults_to_the_winner_on_validation(finished, model_folder):
    manifest = Predictor.load(finished.bundle).bundle.manifest
    best_rule = max(manifest.validation["simulated_speedup_by_threshold"]["hvd"].values())
    trees_won = manifest.validation["simulated_hvd_tree_speedup"] > best_rule
    assert manifest.method == ("hvd_tree" if trees_won else "hvd")
    assert Decoder.from_pretrained(finished.bundle)._policy.drafter == (
        "model" if trees_won else "fallback"
    )
    assert (
        Decoder.from_pretrained(finished.bundle, drafter=model_folder)._policy.drafter == "fallback"
    )


def test_a_bundle_of_format_1_still_decodes_and_evaluates(finished, output, tmp_path):
    bundle = output / "export"
    manifest = json.loads((bundle / "manifest.json").read_text())
    del manifest["candidate_feature_names"], manifest["sv"]
    for name in ("acceptance.pt", "acceptance.safetensors"):
        del manifest["sha256"][name]
        (bundle / name).unlink()
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    edit_manifest(bundle, format_version=1, method="hvd")

    old, new = Decoder.from_pretrained(bundle), Decoder.from_pretrained(finished.bundle)
    assert old.generate("red cat", 20).token_ids == new.generate("red cat", 20).token_ids
    with pytest.raises(HVDError, match="older than hvd_tree"):
        Decoder.from_pretrained(bundle, method="hvd_tree")
    limit = "prompts.workloads.words.limit=2"
    hvd_train(finished.config, tmp_path / "drift", "--evaluate", bundle, limit)
    assert {"hvd", "hvd_tree"} & metrics_of(tmp_path / "drift")["methods"].keys() == {"hvd"}
