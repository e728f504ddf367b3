import random

import pytest
import torch

from hvd.targets import linear, slots
from hvd.targets.interface import Block, Drafts
from hvd.targets.lean import LeanTarget
from hvd.targets.masked import MaskedTarget
from hvd.targets.select import make_target
from hvd.tree import Tree
from tiny import tiny_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
BOTH_KINDS = ["sliding_attention", "full_attention"]
LEAN = [
    ("llama", {}),
    ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    ("llama", {"head_dim": 32, "tie_word_embeddings": True}),
    ("qwen2", {}),
    ("qwen3", {"head_dim": 32}),
]


def random_tree(rng, root, size):
    parents = [-1] + [rng.randrange(node) for node in range(1, size)]
    return Tree([root, *rng.sample(range(200), size - 1)], parents)


def path_to(tree, node):
    return [*path_to(tree, tree.parents[node]), node] if node >= 0 else []


@torch.inference_mode()
def assert_verifies_like_a_plain_pass(target, model, taps=(1, 0), atol=2e-5, rows=1):
    """Rows sit some passes out, and are handed to new sequences."""
    rng = random.Random(0)
    session = target.open(rows, 4, taps)  # too small, so that it has to grow
    texts = [rng.choices(range(200), k=length) for length in (23, 3, 9)[:rows]]
    for step in range(6):
        if step == 3 and rows > 1:
            session.restart(0)
            texts[0] = rng.choices(range(200), k=20)
        blocks = {
            row: Block(
                text[session.lengths[row] : -1], random_tree(rng, text[-1], rng.randint(1, 12))
            )
            for row, text in enumerate(texts)
            if rows == 1 or row != step % 4
        }
        for row, (logits, hidden) in session.verify(blocks).items():
            tree, tokens = blocks[row].tree, texts[row]
            assert len(hidden) == len(blocks[row])
            for node in range(len(tree)):
                ids = tokens[:-1] + [tree.tokens[at] for at in path_to(tree, node)]
                plain = model(torch.tensor([ids], device=model.device), output_hidden_states=True)
                tapped = torch.cat([plain.hidden_states[layer][0, -1] for layer in taps])
                ours = logits[node], hidden[node - len(tree)]
                torch.testing.assert_close(ours, (plain.logits[0, -1], tapped), atol=atol, rtol=0)
            path = path_to(tree, rng.randrange(len(tree)))
            session.keep(row, path)
            tokens += [*(tree.tokens[node] for node in path[1:]), rng.randrange(200)]


@pytest.mark.parametrize(("family", "changes"), LEAN)
@pytest.mark.parametrize("packed", [True, False])
def test_the_lean_pass_scores_trees_and_rolls_back(family, changes, packed, monkeypatch):
    if not packed:
        monkeypatch.setattr(linear, "_can_pack", lambda dtype: False)
    monkeypatch.setattr(slots, "PROMPT_CHUNK", 7)
    model = tiny_model(family, **changes)
    target = make_target(model)
    assert isinstance(target, LeanTarget)
    assert_verifies_like_a_plain_pass(target, model, rows=3 if packed else 1)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("phi", {}),
        ("mistral", {"sliding_window": 6}),
        ("gemma3_text", {"sliding_window": 3, "head_dim": 8, "layer_types": BOTH_KINDS}),
    ],
)
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_models_own_pass_scores_trees_and_rolls_back(family, changes, attention):
    model = tiny_model(family, attention=attention, **changes)
    target = make_target(model)
    assert isinstance(target, MaskedTarget)
    assert_verifies_like_a_plain_pass(target, model, rows=3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_takes_the_lean_pass(dtype):
    assert isinstance(make_target(tiny_model().to(dtype)), LeanTarget)


def test_a_changed_model_fails_the_check_and_uses_its_own_pass():
    model = tiny_model()
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    with pytest.warns(UserWarning, match="fast path disagrees"):
        assert isinstance(make_target(model), MaskedTarget)


def test_a_users_hook_needs_the_models_own_pass():
    model = tiny_model()
    model(torch.tensor([[1]]), output_hidden_states=True)  # leaves transformers' own hooks behind
    assert isinstance(make_target(model), LeanTarget)
    model.model.layers[0].register_forward_hook(lambda *_: None)
    assert isinstance(make_target(model), MaskedTarget)


def test_alibi_takes_chains_only():
    assert make_target(tiny_model("bloom", attention="eager")).drafts == Drafts.CHAINS
