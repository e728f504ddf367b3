"""Keys stay apart through retraining, reloading and saved caches."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from blocks import DFLASH, save_block
from hvd import Decoder, HVDError
from hvd.base.files import digest, file_digest
from hvd.base.keys import PUBLIC, UNKEYED, key_digest
from hvd.bundle.manifest import Bundle
from hvd.bundle.warm_cache import load_cache, save_cache
from hvd.drafters.recycling import TokenRecycling
from hvd.serving.builtin.backend import Backend
from hvd.serving.builtin.settings import ServerSettings
from hvd.targets.loading import tokenizer_fingerprint
from hvd_train.common.corpus import read_requests, read_traces
from hvd_train.replay.warm_cache import warm_successors
from logged_calls import ODD_CALLS, log_line
from runs import edit_manifest, hvd, hvd_train, write_config, write_jsonl
from tiny import VOCABULARY, tiny_tokenizer

# Each writes its own fifty tokens, after one that all of them use.
WRITERS, COMMON = {1: "alice", 2: "bob", 3: None}, 7


@pytest.fixture(scope="module")
def run(tmp_path_factory, model_folder):
    folder, rng = tmp_path_factory.mktemp("keys"), np.random.default_rng(0)
    lines = []
    for number in range(90):
        band, key = [*WRITERS.items()][number % 3]
        output = [COMMON, *np.tile(50 * band + rng.integers(0, 5, 5), 3).tolist()]
        lines.append(log_line(number, key=key and key_digest(key), token_ids=output))
    lines += [line | {"token_ids": [COMMON, 150]} for line in ODD_CALLS.values()]
    ours = {"tokenizer": tokenizer_fingerprint(tiny_tokenizer())}
    log = write_jsonl(folder / "calls.jsonl", [line | ours for line in lines])
    config = write_config(folder, model_folder, log)
    hvd_train(config, folder / "out", "--stage", "export", "traces.source=logged", "train.epochs=1")
    return folder / "out"


def writers_in(warm):
    """Whose text the outputs hold, which must also be whose text the table holds."""
    table = warm.successors.ids[warm.successors.probabilities > 0]
    of_outputs, of_table = (
        {WRITERS[token // 50] for token in tokens.tolist() if token != COMMON}
        for tokens in (np.concatenate([np.empty(0, int), *warm.outputs]), table)
    )
    assert of_outputs == of_table
    return of_outputs


def serve(bundle, *keys, **settings):
    return Backend(ServerSettings(bundle=str(bundle), api_key=[*keys], device="cpu", **settings))


def writers_by_key(backend):
    return {key: writers_in(tenant.contents()) for key, tenant in backend._tenants.items()}


def test_odd_calls_are_trained_on_and_no_stand_in_passes_for_text(run, model_folder, tmp_path):
    assert len(read_requests(run)) == 90 + len(ODD_CALLS)
    lines = [*map(log_line, range(30)), *ODD_CALLS.values()]  # for another tokenizer
    config = write_config(tmp_path, model_folder, write_jsonl(tmp_path / "calls.jsonl", lines))
    hvd_train(config, tmp_path / "out", "--stage", "prompts", "traces.source=logged")
    summary = json.loads((tmp_path / "out" / "prompts" / "summary.json").read_text())
    assert summary["calls"] + sum(summary["skipped"].values()) == len(lines)
    assert summary["skipped"]["the prompt is empty"] == 2
    texts = [tiny_tokenizer().decode(it.logged_ids) for it in read_requests(tmp_path / "out")]
    assert not any(re.search("[0-9a-f]{64}", text) for text in texts)


@pytest.mark.parametrize(
    "expected",
    [
        {None: {"alice", "bob", None}},
        {"alice": {"alice", None}},
        {"alice": {"alice"}, "bob": {"bob"}, "carol": set()},
    ],
)
def test_each_key_gets_its_own_text_also_after_a_reload_and_a_restart(
    run, model_folder, tmp_path, capsys, expected
):
    keys, bundle = [*filter(None, expected)], tmp_path / "export"
    settings = {"model": str(model_folder), "cache": str(tmp_path / "cache")}
    bundle.mkdir()
    backend = serve(bundle, *keys, **settings)
    shutil.copytree(run / "export", bundle, dirs_exist_ok=True)
    backend.reload()
    assert writers_by_key(backend) == expected
    assert capsys.readouterr().err.count("names no API key") == (len(keys) > 1)
    backend.save_caches()
    saved = [writers_in(load_cache(it, VOCABULARY, None)) for it in tmp_path.glob("cache*")]
    assert {*map(frozenset, saved)} == {*map(frozenset, expected.values())}
    assert writers_by_key(serve(bundle, *keys, **settings)) == expected


def test_a_fork_gets_no_keys_text(run):
    decoder = Decoder.from_pretrained(run / "export")
    assert writers_in(decoder._tenant.contents()) == {"alice", "bob", None}
    fork = decoder.fork()
    assert writers_in(fork._tenant.contents()) == {None}
    fork.clear_cache()
    assert writers_in(fork.fork()._tenant.contents()) == {None}
    assert fork.generate([COMMON], 8).token_ids == decoder.generate([COMMON], 8).token_ids


def test_the_owners_tables_add_up_to_the_table_of_all_text(run):
    joined = Bundle(run / "export").warm_cache(VOCABULARY).successors
    whole = warm_successors(run, read_traces(run), VOCABULARY)
    np.testing.assert_allclose(joined.probabilities, whole.probabilities, 1e-5)
    assert joined.ids[COMMON, 0] == whole.ids[COMMON, 0]
    shown = hvd("inspect", run / "export").stdout
    assert "2 API keys; users without a known API key" in shown


@pytest.mark.parametrize(
    ("owner", "keys", "served"),
    [
        (UNKEYED, "ab", ""),
        (UNKEYED, "a", "a"),
        (PUBLIC, "ab", "ab"),
        (key_digest("b"), "ab", "b"),
        (key_digest("b"), "a", "a"),
    ],
)
def test_states_go_by_owner_too(output, owner, keys, served):
    edit_manifest(output / "export", owners=[owner])
    for key, tenant in serve(output / "export", *keys)._tenants.items():
        held = tenant.contents()
        parts = held.outputs, held.states.tokens, held.successors.probabilities.nonzero()[0]
        assert [len(part) > 0 for part in parts] == [key in served] * 3


def test_an_older_saved_cache_loses_the_bundles_text_and_a_newer_one_keeps_to_its_key(
    run, finished, tmp_path
):
    """The last release gave every key the whole bundle, and saved that under the key's name."""
    bundle, cache = run / "export", tmp_path / "cache.safetensors"
    files = {key: cache.with_stem(f"cache-{digest(key)[:8]}") for key in ("alice", "bob")}
    whole, own = Bundle(bundle).warm_cache(VOCABULARY), np.arange(100, 120, dtype=np.int32)
    states = Bundle(finished.bundle).warm_cache(VOCABULARY).states
    old = replace(whole, outputs=[*whole.outputs, own], states=states, drafter_savings=np.ones(6))
    save_cache(files["bob"], old, VOCABULARY, None)
    for _ in range(2):
        backend = serve(bundle, "alice", "bob", cache=str(cache))
        held = backend._tenants["bob"].contents()
        assert (writers_in(held), len(held.states.tokens)) == ({"bob"}, 0)
        assert held.outputs[-1].tolist() == own.tolist()
        backend.save_caches()
    shutil.copy(files["alice"], files["bob"])
    with pytest.raises(HVDError, match="saved for another API key"):
        serve(bundle, "alice", "bob", cache=str(cache))


def test_a_drafter_that_learnt_several_keys_text_serves_none_of_them(run, tmp_path, capsys):
    bundle = shutil.copytree(run / "export", tmp_path / "export")
    head = save_block(bundle / "drafter", DFLASH)
    sums = {f"drafter/{path.name}": file_digest(path) for path in head.iterdir()}
    edit_manifest(
        bundle, drafter={"model": "./drafter"}, sha256=Bundle(bundle).manifest.sha256 | sums
    )
    decoder = Decoder.from_pretrained(bundle)
    assert not isinstance(decoder._runtime.fallback, TokenRecycling)
    for runtime in (decoder.fork()._runtime, serve(bundle, "alice", "bob").runtime):
        assert isinstance(runtime.fallback, TokenRecycling)
    assert "the bundle's drafter" in capsys.readouterr().err
