"""Draft models that are not built quite like their target."""

import copy
import json

import pytest

from hvd import Decoder, HVDError
from tiny import SHARING, save_tiny, stock_greedy, tiny_model, tiny_tokenizer

PROMPT = [5, 9, 21, 5, 9, 21, 5, 9, 30, 5, 9]


@pytest.mark.parametrize(("target_size", "draft_size"), [(272, 260), (260, 320)])
@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_vocabulary_may_be_padded_or_extended(target_size, draft_size, has_tokenizer, tmp_path):
    model = tiny_model(vocab_size=target_size, initializer_range=0.3)
    small = copy.deepcopy(model)
    small.resize_token_embeddings(draft_size, mean_resizing=False)
    small.save_pretrained(tmp_path)
    tiny_tokenizer(extra=["<theirs>"]).save_pretrained(tmp_path)
    tokenizer = tiny_tokenizer(extra=["<ours>", "<tool>"]) if has_tokenizer else None
    decoder = Decoder(model, tokenizer, drafter=tmp_path, method="drafter")
    for prompt in ([target_size - 1, *PROMPT], PROMPT):
        result = decoder.generate(prompt, 16)
        assert result.token_ids == stock_greedy(model, prompt, 16)
    assert result.stats.accepted > 5
    sampled = [
        each.generate(PROMPT, 16, temperature=2, seed=0) for each in (decoder, Decoder(model))
    ]
    assert sampled[0].token_ids == sampled[1].token_ids


def test_other_meanings_of_ordinary_tokens_are_refused(tmp_path):
    file = save_tiny(tmp_path) / "tokenizer.json"
    described = json.loads(file.read_text())
    ids = described["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(described))
    with pytest.raises(HVDError, match="another tokenizer"):
        Decoder(tiny_model(), tiny_tokenizer(), drafter=tmp_path)


def test_layers_may_share_keys_and_values(tmp_path):
    model = tiny_model("gemma4_text", **SHARING)
    model.save_pretrained(tmp_path)
    result = Decoder(model, drafter=tmp_path, method="drafter").generate(PROMPT, 20)
    assert result.token_ids == stock_greedy(model, PROMPT, 20)
    assert result.stats.accepted == result.stats.drafted > 5
