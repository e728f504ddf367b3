import json
import random
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from hvd import Decoder, HVDError, Predictor
from hvd.allocation import costs
from hvd.allocation.costs import PassCosts, pass_costs
from hvd.allocation.growth import LARGEST_TREE, SIGNALS
from hvd.allocation.tree_allocator import CandidateSources
from hvd.base.settings import CacheSettings
from hvd.base.tree import Tree
from hvd.bundle.mlp import run_network
from hvd.cache.candidates import CANDIDATE_FEATURES, record_predictions
from hvd.cache.successors import Successors
from hvd.cache.suffix_cache import SuffixCache
from hvd.targets.model import Model
from hvd_train.common.corpus import read_traces, sample_traces
from hvd_train.simulation.cursor import candidate_rows
from naive_cache import CLASSES, repetitive
from runs import edit_manifest, hvd_train, metrics_of, run_torchscript
from scripted import Scripted
from tiny import VOCABULARY, stock_greedy, tiny_model


def linear_costs(token):
    return PassCosts(by_size=[1 + token * size for size in range(LARGEST_TREE)])


@pytest.fixture
def states(finished, predictor):
    """Gives a bundle's allocator and sources at every fifth position of some test traces."""
    warm = predictor.bundle.warm_cache(VOCABULARY)
    cache = SuffixCache(CacheSettings(), warm.outputs)

    def each(costs, **changes):
        allocator = replace(predictor.allocator(costs), **changes)
        for trace, prompt in sample_traces(read_traces(finished.output), "test", 3):
            with cache.trial(prompt) as lookup:
                sources = CandidateSources(lookup, warm.successors, predictor.token_classes)
                for first in range(0, len(trace.output), 5):
                    yield allocator, sources
                    lookup.extend(trace.output[first : first + 5].tolist())

    return each


def trees(states, depth=LARGEST_TREE):
    return [allocator.plan({0: sources}, {0: depth}, None)[0] for allocator, sources in states]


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


def test_growth_weighs_the_rows_that_replay_writes(states, predictor):
    compared = 0
    for allocator, sources in states(linear_costs(0), branches=False):
        (tree,) = trees([(allocator, sources)], 6)
        features, on_path, covered = sources.along(np.array(tree.tokens[1:], np.int32))
        assert covered == len(tree) - 1
        odds = np.exp([run_network(predictor._acceptance, row) for row in features])
        hazards, depths = odds / (1 + odds), features[:, CANDIDATE_FEATURES.index("depth")]
        hazards /= np.maximum(1, np.bincount(depths.astype(int), hazards))[depths.astype(int)]
        assert tree.chances[1:] == pytest.approx(np.cumprod(hazards[on_path]))
        compared += covered
    assert compared > 50


def test_a_tree_has_the_size_that_gives_most_tokens_for_its_cost(states):
    steps = PassCosts(by_size=[1 + 0.4 * (size // 6) + 0.01 * size for size in range(LARGEST_TREE)])
    sizes = set()
    for whole, tree in zip(trees(states(linear_costs(0))), trees(states(steps)), strict=True):
        rates = np.cumsum(whole.chances) / steps.by_size[: len(whole)]
        assert tree.tokens == whole.tokens[: rates.argmax() + 1]
        assert sorted(whole.chances, reverse=True) == list(whole.chances)
        assert len(set(zip(whole.parents, whole.tokens, strict=True))) == len(whole)
        sizes.add(len(tree))
    assert len(sizes) > 1


def test_nothing_is_drafted_where_nothing_pays(states):
    assert {len(tree) for tree in trees(states(linear_costs(1.01)))} == {1}


def test_a_tree_keeps_to_its_depth_and_to_a_chain(states):
    assert max(max(tree.depths) for tree in trees(states(linear_costs(0)), depth=3)) == 3
    assert all(
        tree == tree.first_chain() for tree in trees(states(linear_costs(0), branches=False))
    )


@pytest.mark.parametrize("knows", [True, False])
def test_a_model_drafter_is_trusted_as_far_as_it_is_right(predictor, knows, cheap_drafts):
    model, prompt = tiny_model(seed=5), [3, 1, 4]  # a model that the bundle knows nothing of
    expected = stock_greedy(model, prompt, 150)
    alone = Decoder(model, predictor=predictor, method="hvd_tree")
    guided = Decoder(model, predictor=predictor, method="hvd_tree")
    script = expected if knows else [(token + 1) % VOCABULARY for token in expected]
    guided._engine.allocator = replace(alone._engine.allocator, helper=Scripted(prompt, script))

    def trust(decoder):
        return decoder._memory.lessons.guidance.trust.weights[SIGNALS.index("drafted")]

    result = guided.generate(prompt, 150)
    assert result.token_ids == expected
    assert np.sign(trust(guided) - trust(guided.fork())) == (1 if knows else -1)
    assert (result.stats.cycles < 0.5 * alone.generate(prompt, 150).stats.cycles) == knows


@pytest.mark.parametrize(("cost", "least", "most"), [(0.1, 0.9, 1), (30.0, 0.001, 0.1)])
def test_a_drafter_is_asked_only_while_it_repays_its_time(states, cost, least, most):
    asked = cycles = 0
    for allocator, sources in states(linear_costs(0.02)):
        allocator.guidance.trust.weights[:] = [
            {"bias": -9, "drafted": 18}.get(name, 0) for name in SIGNALS
        ]

        def consult(rows, root=sources.lookup.last_token):
            nonlocal asked
            asked += 1
            return {0: Tree.chain(root, [1] * 20, "drafter", [0.9] * 20)}, cost

        for _ in range(5):
            allocator.plan({0: sources}, {0: LARGEST_TREE}, consult)
            cycles += 1
    assert least <= asked / cycles <= most


def test_predictions_blend_and_a_rejected_row_only_fills_a_gap():
    table = Successors.empty(4)
    tokens, weights = np.array([1, 1, 1, 2], np.int32), np.array([0.5, 0.5, 0, 0], np.float32)
    ids = np.array([[3, 0], [2, 3], [1, 0], [1, 0]], np.int32)
    record_predictions(*table, tokens, ids, np.tile(np.float32([0.75, 0.25]), (4, 1)), weights)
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
    assert first.by_size == sorted(first.by_size)
    (kept,) = (tmp_path / "hvd" / "costs").iterdir()
    kept.write_text("{")
    pass_costs(model)
    pass_costs(Model(tiny_model(num_hidden_layers=3)))
    assert len(measured) == 3


def test_costs_need_neither_a_writable_folder_nor_a_long_context(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert len(pass_costs(Model(tiny_model("gpt2", max_position_embeddings=30))).by_size) == 12


def test_bare_torchscript_gives_the_decoders_chances(finished, predictor, tmp_path):
    rows = pl.read_parquet(finished.output / "replay" / "candidates" / "validation.parquet")
    features = rows.select(CANDIDATE_FEATURES).to_numpy(order="c")[::9].copy()
    scripted = run_torchscript(finished.bundle / "acceptance.pt", features, tmp_path)
    odds = np.exp([run_network(predictor._acceptance, row) for row in features])
    assert odds / (1 + odds) == pytest.approx(scripted, abs=1e-4)
    accepted = rows["accepted"].to_numpy()[::9]
    assert np.mean(scripted, where=accepted) > 2 * np.mean(scripted, where=~accepted)


def test_the_bundle_defaults_to_the_winner_on_validation(finished, model_folder):
    manifest = Predictor.load(finished.bundle).bundle.manifest
    best_rule = max(manifest.validation["simulated_speedup_by_threshold"]["hvd"].values())
    trees_won = manifest.validation["simulated_hvd_tree_speedup"] > best_rule
    assert manifest.method == ("hvd_tree" if trees_won else "hvd")
    assert Decoder.from_pretrained(finished.bundle)._policy.drafter == (
        "allocator" if trees_won else "fallback"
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
