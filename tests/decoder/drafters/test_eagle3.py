import json
import math
import shutil

import pytest
import safetensors.torch
import torch

from heads import PROMPT, VECTORS, drafted, drafter_for, target
from hvd import Decoder, HVDError, Predictor
from hvd.base.tree import Tree
from hvd.bundle.warm_cache import WarmCache
from hvd.drafters.eagle3.drafter import HeadRows
from hvd.requests.request import Request
from hvd.requests.rules import Rules
from hvd.targets.interface import Block
from hvd.targets.masked import MaskedTarget
from hvd.targets.model import Model
from tiny import stock_greedy, tiny_model

CASES = ["llama", "qwen3", "qwen3_wide_head"]
IDS = "eagle_aux_hidden_state_layer_ids"


@torch.inference_mode()
def first_draft(head, **settings):
    """The first-step logits, and the scores of a whole tree."""
    model = Model(target())
    drafter = drafter_for(model, head, **settings)
    drafting, block = HeadRows(drafter.head), Block(PROMPT[:-1], Tree.chain(PROMPT[-1]))
    drafting.observe(block, model.target.open(1, 32, drafter.taps).verify({0: block})[0], [0])
    logits, tree = drafted(drafter, drafting, [*PROMPT, 7])
    return logits, torch.tensor(tree.chances).log()


def cycles_of(decoder, prompt, most):
    request = Request(list(prompt), decoder._runtime.model.rules_for(prompt, most))
    decoder._lock.run(decoder._engine_for([request]))
    return request.cycles


def rewritten(folder, config=lambda fields: fields, tensors=lambda found: found):
    head = VECTORS / "llama" / "head"
    folder.mkdir(exist_ok=True)
    fields = json.loads((head / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config(fields)))
    found = safetensors.torch.load_file(head / "model.safetensors")
    safetensors.torch.save_file(tensors(found), folder / "model.safetensors")
    return folder


def as_speculators(folder, extra=None, layer=None, **top):
    top = {"norm_before_residual": False, **top}

    def config(fields):
        size = fields.pop("draft_vocab_size")
        nested = {"transformer_layer_config": {**fields, **(layer or {})}}
        return {"speculators_model_type": "eagle3", "draft_vocab_size": size, **nested, **top}

    def tensors(found):
        renamed = {key.replace("midlayer.", "layers.0."): value for key, value in found.items()}
        return {**renamed, **(extra or {})}

    return rewritten(folder, config, tensors)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("own_pass", [False, True])
@torch.inference_mode()
def test_every_round_matches_the_vectors(case, own_pass):
    expected = json.loads((VECTORS / case / "expected.json").read_text())
    stock = target(case)
    model = Model(stock)
    drafter = drafter_for(model, VECTORS / case / "head")
    assert list(drafter.taps) == expected["hidden_state_indices"]
    session = (MaskedTarget(stock) if own_pass else model.target).open(1, 8, drafter.taps)
    drafting, tree = HeadRows(drafter.head), None
    for want in expected["rounds"]:
        new, path = want["new_ids"], want["path_in_previous_tree"]
        if path is None:
            block, path = Block(new[:-1], Tree.chain(new[-1])), [0]
        else:
            block = Block([], tree)
        scores = session.verify({0: block})[0]
        session.keep(0, path)
        drafting.observe(block, scores, path)
        assert scores.logits[path[-1]].argmax() == want["root_token"]
        features = scores.hidden[len(block.unseen) + path[-1]]
        assert features.tolist() == pytest.approx(want["last_features"], abs=2e-4, rel=0)

        logits, tree = drafted(drafter, drafting, [*want["context_ids"], want["root_token"]])
        assert drafting.committed == want["draft_cache_length"]
        assert logits.tolist() == pytest.approx(want["first_step_logits"], abs=2e-4, rel=0)
        for field in ("tokens", "parents", "depths"):
            assert getattr(tree, field) == want["tree"][field]
        assert list(map(math.log, tree.chances)) == pytest.approx(
            want["tree"]["scores"], abs=2e-4, rel=0
        )


@pytest.mark.parametrize("case", CASES)
def test_an_unforced_run_accepts_what_the_reference_did(case):
    want = json.loads((VECTORS / case / "expected.json").read_text())["greedy"]
    stock = target(case)
    stock.generation_config.eos_token_id = None
    decoder = Decoder(stock, drafter=VECTORS / case / "head", method="drafter")
    runtime = decoder._runtime
    runtime.fallback = drafter_for(runtime.model, VECTORS / case / "head")
    cycles = cycles_of(decoder, want["prompt_ids"], 40)
    tokens = [token for cycle in cycles for token in cycle.tokens]
    assert tokens[: len(want["output_ids"])] == want["output_ids"]
    accepted = [len(cycle.tokens) - 1 for cycle in cycles[1:]]
    assert accepted[: len(want["accepted_per_round"])] == want["accepted_per_round"]


def test_cache_cycles_cost_the_head_nothing_and_it_catches_up_exactly(monkeypatch):
    stock = target()
    stock.generation_config.eos_token_id = None
    decoder = Decoder(stock, drafter=VECTORS / "llama" / "head", threshold=1.0)
    expected = stock_greedy(stock, PROMPT, 60)  # past the head's max_position_embeddings
    lookup = decoder._tenant.cache.open([1])
    lookup.extend(expected[5:25])
    decoder._tenant.cache.close(lookup)
    caught_up, catch_up = [], HeadRows.catch_up

    def recorded(self, tokens):
        state = catch_up(self, tokens)
        caught_up.append((list(tokens), state, self.memory[:, :, : self.committed].clone()))
        return state

    monkeypatch.setattr(HeadRows, "catch_up", recorded)
    cycles = cycles_of(decoder, PROMPT, 60)
    assert [token for cycle in cycles for token in cycle.tokens] == expected
    sources = [cycle.source for cycle in cycles]
    assert len(caught_up) == sources.count("drafter")
    assert "cache" in sources[: len(sources) - sources[::-1].index("drafter")]

    tokens, *kept = caught_up[-1]
    runtime, block = decoder._runtime, Block(tokens[:-2], Tree.chain(tokens[-2]))
    with torch.inference_mode():
        fresh = HeadRows(runtime.fallback.head)
        session = runtime.model.target.open(1, 8, runtime.fallback.taps)
        fresh.observe(block, session.verify({0: block})[0], [0])
        anew = [catch_up(fresh, tokens), fresh.memory[:, :, : fresh.committed]]
        torch.testing.assert_close(anew, kept, atol=2e-4, rtol=0)


def test_a_head_drafts_past_the_positions_that_it_declares(tmp_path):
    stock, prompt = target(), (PROMPT * 2040)[:2040]
    stock.config.max_position_embeddings, stock.generation_config.eos_token_id = 4096, None
    head = rewritten(tmp_path, lambda fields: {**fields, "max_position_embeddings": 2048})
    cycles = cycles_of(Decoder(stock, drafter=head, method="drafter"), prompt, 32)
    assert [token for cycle in cycles for token in cycle.tokens] == stock_greedy(stock, prompt, 32)
    assert all(cycle.drafted for cycle in cycles[1:-1])


@pytest.mark.parametrize(("drafter", "share"), [("head", 1.1), ("target", 0.8)])
def test_hvd_tree_merges_a_model_drafters_tree(drafter, share, finished, cheap_drafts):
    """The head is random, so it can only do no harm."""
    stock, predictor = target(), Predictor.load(finished.bundle)
    stock.generation_config.eos_token_id = None
    predictor.check_tokens = lambda *_: None  # any predictor must give the same tokens
    predictor.bundle.warm_cache = lambda vocabulary, audience: WarmCache.empty(vocabulary)
    options = {"predictor": predictor, "method": "hvd_tree"}
    guided = Decoder(stock, drafter=VECTORS / "llama" / drafter, **options)
    prompts = [PROMPT, PROMPT[:3], PROMPT[::-1]]
    results = guided.generate_batch(prompts, 30, batch_size=2)
    assert [result.token_ids for result in results] == [stock_greedy(stock, p, 30) for p in prompts]
    alone = Decoder(stock, **options).generate_batch(prompts, 30, batch_size=2)
    assert sum(r.stats.cycles for r in results) < share * sum(r.stats.cycles for r in alone)
    assert guided._tenant.learned.drafter_budget.savings[0] != 1  # so it was asked


def test_the_bin_and_speculators_layouts_give_the_same_head(tmp_path):
    expected = first_draft(VECTORS / "llama" / "head")
    pickled = rewritten(tmp_path / "bin")
    torch.save(
        safetensors.torch.load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin"
    )
    (pickled / "model.safetensors").unlink()
    for head in (pickled, as_speculators(tmp_path / "speculators")):
        torch.testing.assert_close(first_draft(head), expected)


def test_a_bin_file_that_holds_more_than_tensors_is_refused(tmp_path):
    head = rewritten(tmp_path)
    (head / "model.safetensors").unlink()
    torch.save({"fc.weight": shutil.which}, head / "pytorch_model.bin")
    with pytest.raises(HVDError, match="Cannot load the drafter"):
        first_draft(head)


def test_a_head_with_the_whole_vocabulary_needs_no_mapping(tmp_path):
    def config(fields):
        return {key: value for key, value in fields.items() if key != "draft_vocab_size"}

    def tensors(found):
        return {**found, "lm_head.weight": torch.randn(256, 32), "d2t": torch.ones(1)}

    assert first_draft(rewritten(tmp_path, config, tensors))[0].shape == (256,)


@pytest.mark.parametrize(
    ("options", "extra", "changes_first_step"),
    [
        ({"norm_before_residual": True}, {}, True),
        ({"norm_output": True}, {}, False),
        ({"norm_before_fc": True}, {"input_norm": 96}, True),
        ({"fc_norm": True}, {f"fc_norm.{third}": 32 for third in range(3)}, True),
        (
            {"layer": {"model_type": "qwen3"}},
            {f"layers.0.self_attn.{p}_norm": 8 for p in "qk"},
            True,
        ),
        ({"layer": {"rope_parameters": {"rope_theta": 50.0}}}, {}, True),
        ({}, {"embed_tokens": (256, 32)}, True),
    ],
)
def test_speculators_options_change_the_arithmetic(tmp_path, options, extra, changes_first_step):
    logits, scores = first_draft(VECTORS / "llama" / "head")
    tensors = {f"{name}.weight": torch.rand(shape) for name, shape in extra.items()}
    new_logits, new_scores = first_draft(as_speculators(tmp_path, tensors, **options))
    assert torch.allclose(new_logits, logits) != changes_first_step
    assert not torch.allclose(new_scores, scores)


@pytest.mark.parametrize(
    ("fields", "settings", "layers"),
    [
        ({IDS: [1, 4, 8]}, {}, [1, 4, 8]),
        ({"eagle_config": {IDS: [1, 4, 8]}}, {}, [2, 5, 9]),
        ({IDS: [1, 4, 8], "eagle_config": {IDS: [0, 1, 2]}}, {}, [1, 4, 8]),
        ({"target_layer_ids": [1, 4, 8]}, {}, [2, 5, 9]),
        ({"eagle_config": {"layer_ids": [1, 4, 8]}}, {}, [1, 4, 8]),
        ({IDS: [1, 4, 8]}, {"target_layers": [0, 3, 6]}, [0, 3, 6]),
    ],
)
def test_every_convention_for_the_layers(tmp_path, fields, settings, layers):
    head = rewritten(tmp_path, lambda config: {**config, **fields})
    assert drafter_for(Model(target()), head, **settings).taps == layers


def test_the_speculators_layout_normalises_before_the_residual_unless_it_says_otherwise(tmp_path):
    expected = first_draft(head := as_speculators(tmp_path, norm_before_residual=True))
    fields = json.loads((head / "config.json").read_text())
    del fields["norm_before_residual"]
    (head / "config.json").write_text(json.dumps(fields))
    torch.testing.assert_close(first_draft(head), expected)


@torch.inference_mode()
def test_requests_that_draft_together_get_the_trees_that_they_get_alone():
    model = Model(target())
    drafter = drafter_for(model, VECTORS / "llama" / "head")
    requests = {
        row: Request([*PROMPT[row:], 7], Rules(len(PROMPT) - row + 2 + room))
        for row, room in ((0, 99), (2, 2), (3, 0), (9, 99))
    }

    def propose(rows):
        drafting = drafter.open(10, None, False)
        for row in rows:
            block = Block.of(requests[row].tokens[:-1])
            scores = model.target.open(1, 32, drafter.taps).verify({0: block})[0]
            drafting.observe(row, block, scores, [0], None)
        return drafting.propose({row: requests[row] for row in rows})

    together = propose(requests)
    assert [max(together[row].depths) for row in (2, 3)] == [2, 0]
    for row, tree in together.items():
        alone = propose([row])[row]
        assert (tree.tokens, tree.parents) == (alone.tokens, alone.parents)
        assert tree.chances == pytest.approx(alone.chances, rel=1e-3)


def test_a_head_for_another_target_is_refused_by_name(tmp_path):
    with pytest.raises(
        HVDError, match=r"llama/head is for another target \(vocabulary 256, not 260"
    ):
        Decoder(tiny_model(), drafter=VECTORS / "llama" / "head")
    head = as_speculators(tmp_path, speculators_config={"verifier": {"name_or_path": "a/Base"}})
    stock = target()
    stock.config.name_or_path = "b/Other"
    with pytest.raises(HVDError, match=r"is for a/Base .* not for b/Other"):
        Decoder(stock, drafter=head)
    stock.config.name_or_path = "mirror/base"
    assert Decoder(stock, drafter=head).generate(PROMPT, 5).stats.drafted > 0


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"num_hidden_layers": 2}, {}, "more than one layer"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {}, "RoPE scaling"),
        ({"hidden_size": "wide"}, {}, "bad config.json"),
        ({"head_dim": 16}, {}, r"q_proj.weight is missing or not of shape \[64, 64\]"),
        ({IDS: [2, 5, 33]}, {}, "the target has 10"),
        ({"speculators_model_type": "medusa"}, {}, "kind medusa"),
        ({"hvd_format_version": 2}, {}, "upgrade hvd"),
        ({}, {"input_norm.weight": torch.ones(96)}, "has the tensor input_norm.weight, for which"),
        ({"eagle_config": {"norm_before_fc": True}}, {}, "input_norm.weight is missing"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "only the last hidden state"),
        ({"eagle_config": {IDS: ["low"]}}, {}, "bad config.json"),
        ({}, {"d2t": torch.zeros(96, dtype=torch.long)}, "d2t and t2d disagree"),
    ],
)
def test_an_unusable_head_is_named(tmp_path, fields, tensors, message):
    head = rewritten(tmp_path, lambda c: {**c, **fields}, lambda found: {**found, **tensors})
    with pytest.raises(HVDError, match=message):
        Decoder(target(), drafter=head)
