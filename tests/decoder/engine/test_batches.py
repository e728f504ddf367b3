import json

import numpy as np
import pytest

from hvd import Decoder, HVDError
from hvd.allocation.batch_budget import fit_budget
from hvd.allocation.costs import PassCosts
from hvd.base.settings import CompanionSettings
from hvd.base.tree import Tree
from hvd.targets.slots import SlotSession
from hvd_train.export.companion_profile import fit_profile
from runs import edit_manifest, error_of, hvd_train, metrics_of
from tiny import stock_greedy, tiny_model

EIGHT_FREE = PassCosts(tokens=[8, 8000], costs=[1, 1000])


def chain(step, length):
    return Tree.chain(0, range(length), "cache", [step] * length)


def test_a_finished_request_makes_room_for_a_waiting_one(monkeypatch):
    model, prompts, widths = tiny_model(), [[1], [2], [3], [4]], []
    model.generation_config.eos_token_id = [stock_greedy(model, [n], 2)[-1] for n in (1, 3)]
    decoder, verify = Decoder(model, method="greedy"), SlotSession.verify
    monkeypatch.setattr(SlotSession, "verify", lambda s, b: widths.append(len(b)) or verify(s, b))
    results = decoder.generate_batch(prompts, 10, batch_size=2)
    assert [len(result.token_ids) for result in results] == [2, 10, 2, 10]
    assert widths == [2] * 10 + [1] * 4


def test_the_budget_goes_to_the_likeliest_tokens_of_any_request():
    trees = {0: chain(0.3, 9), 3: chain(0.9, 9), 4: Tree.chain(0)}
    cut = fit_budget(trees, dict.fromkeys(trees, 10), EIGHT_FREE)
    assert [len(tree) - 1 for tree in cut.values()] == [0, 5, 0]


def test_a_full_pass_takes_no_drafts_unless_drafting_was_dear():
    trees, contexts = dict.fromkeys(range(80), chain(0.9, 3)), dict.fromkeys(range(80), 10)
    assert {len(tree) for tree in fit_budget(trees, contexts, EIGHT_FREE).values()} == {1}
    assert {len(tree) for tree in fit_budget(trees, contexts, EIGHT_FREE, 100).values()} == {4}


@pytest.mark.parametrize("method", ["drafter", "suffix", "hvd", "hvd_tree"])
def test_drafts_shrink_as_the_batch_grows(method, predictor, monkeypatch):
    monkeypatch.setattr("hvd.engine.runtime.pass_costs", lambda model: EIGHT_FREE)
    decoder = Decoder(tiny_model(initializer_range=0.05), predictor=predictor, method=method)
    prompts = [[first, 2, 3] for first in range(8)]
    narrow, wide = (
        sum(r.stats.drafted for r in decoder.fork().generate_batch(prompts, 40, batch_size=size))
        for size in (2, 8)
    )
    assert narrow > 4 * wide


def test_a_bad_batch_is_named_before_any_work():
    decoder = Decoder(tiny_model())
    assert decoder.generate_batch([]) == []
    for prompts, options, message in [
        ([[1], []], {}, r"prompts\[1\]: The prompt is empty"),
        ("text", {}, "list of prompts"),
        ([[1]], {"batch_size": 0}, "batch_size"),
    ]:
        with pytest.raises(HVDError, match=message):
            decoder.generate_batch(prompts, **options)
    assert not decoder._tenant.cache.outputs


@pytest.mark.parametrize("informative", [True, False])
def test_information_gain_is_measured_on_other_tokens(informative):
    rng = np.random.default_rng(0)
    s, a, luck = rng.random((3, 2, 4000))
    parts = np.stack([s, a, (s if informative else luck) > 0.5], 1)
    profile = fit_profile(CompanionSettings(drafter="d", companion="c"), *parts)
    assert profile.entropy_bits == pytest.approx(1, abs=0.01)
    assert (
        profile.information_gain_bits > 0.85 if informative else profile.information_gain_bits < 0
    )


def test_the_pipeline_profiles_and_evaluates_sv(trio):
    assert "bits in a drafted token's acceptance" in trio.result.stderr
    sv = metrics_of(trio.output)["methods"]["sv"]
    assert (sv["identical_to_greedy"], sv["cache_share"]) == (1, 0)
    assert sv["mean_accepted"] > 0.3


def test_sv_verifies_what_its_table_trusts(trio, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "hvd.engine.runtime.pass_costs", lambda model: PassCosts(tokens=[1, 6], costs=[10, 15])
    )
    decoder = Decoder.from_pretrained(trio.bundle, method="sv")
    profile = decoder._runtime.companion.profile
    for chance, drafts in ((0.0, False), (1.0, True)):
        profile.table[:] = [[chance] * len(row) for row in profile.table]
        assert (decoder.generate("red cat", 20).stats.drafted > 0) == drafts


def test_a_bundle_of_format_2_serves_all_but_sv(finished, output):
    path = output / "export" / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["sv"]
    path.write_text(json.dumps(manifest))
    edit_manifest(path.parent, format_version=2)
    old, new = (
        Decoder.from_pretrained(b, method="hvd_tree") for b in (path.parent, finished.bundle)
    )
    assert old.generate("red cat", 20).token_ids == new.generate("red cat", 20).token_ids
    with pytest.raises(HVDError, match=r"export\.sv"):
        Decoder.from_pretrained(path.parent, method="sv")


def test_a_missing_companion_is_named_before_the_run(finished, tmp_path, model_folder):
    names = [f"export.sv.drafter={model_folder}", "export.sv.companion=./nowhere"]
    assert "nowhere" in error_of(hvd_train(finished.config, tmp_path, *names, succeeds=False))
    assert not (tmp_path / "prompts").exists()
