import json

import llguidance
import llguidance.hf
import pytest
import torch

from hvd import Decoder, HVDError
from hvd.base.settings import METHODS
from hvd.base.tree import Tree
from hvd.requests.schema import Schema
from tiny import RECURRENT, stock_greedy, tiny_model, tiny_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "temperature": {"enum": [1, 12, "warm"]},
        "remarks": {"type": "array", "items": {"$ref": "#/$defs/word"}, "maxItems": 3},
    },
    "required": ["temperature", "remarks"],
    "additionalProperties": False,
    "$defs": {"word": {"type": "string", "maxLength": 6}},
}
PROMPTS = ["one", '{"temperature": 13, "remarks": ["a", "a"]} {"temperature": 12, "rem', "3"]


def reference(model, tokenizer, prompt):
    """Plain constrained decoding, by transformers and llguidance alone."""
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    grammar = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, spacing)
    matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer, 260), grammar)
    ids = tokenizer.encode(prompt)

    def mask(tokens, scores):
        if tokens.shape[1] > len(ids):
            assert matcher.consume_token(int(tokens[0, -1]))
        return scores.masked_fill(torch.tensor(list(matcher.compute_logit_bias())) == 0, -torch.inf)

    return stock_greedy(
        model, ids, 200, logits_processor=[mask], eos_token_id=tokenizer.eos_token_id
    )


@pytest.mark.parametrize("method", [method for method in METHODS if method != "sv"])
def test_every_method_gives_plain_constrained_decoding(finished, cheap_drafts, method):
    decoder = Decoder.from_pretrained(finished.bundle, method=method)
    plain = Decoder.from_pretrained(finished.bundle, method="greedy")
    model = type(tiny_model()).from_pretrained(decoder._runtime.model.config.name_or_path)
    results = decoder.generate_batch(PROMPTS, 200, json_schema=SCHEMA)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert result.token_ids == reference(model, tiny_tokenizer(), prompt)
        assert json.loads(result.text).keys() == {"temperature", "remarks"}
        forced = len('{"temperature": , "remarks": [')
        assert (
            result.stats.accepted == 0
            if method == "greedy"
            else result.stats.accepted >= forced - 2
        )
        options = {"json_schema": json.dumps(SCHEMA), "temperature": 1, "top_k": 3, "seed": 5}
        assert (
            "".join(decoder.stream(prompt, 40, **options))
            == plain.generate(prompt, 40, **options).text
        )


def test_a_model_that_verifies_only_chains():
    model, tokenizer = tiny_model("qwen3_5_text", **RECURRENT), tiny_tokenizer()
    result = Decoder(model, tokenizer).generate(PROMPTS[1], 200, json_schema=SCHEMA)
    assert result.token_ids == reference(model, tokenizer, PROMPTS[1])


def test_a_draft_loses_what_is_forbidden_and_gains_what_is_forced():
    tokenizer = tiny_tokenizer()
    grammar = Decoder(tiny_model(), tokenizer)._runtime.grammars.of_schema(
        Schema({"type": "boolean"})
    )
    tree = Tree(
        tokenizer.encode("_txfry"), [-1, 0, 0, 0, 1, 2], "drafter", [1, 0.9, 0.9, 0.1, 0.8, 0.8]
    )
    fitted = grammar.fit_draft(tree, room=9)
    assert (tokenizer.decode(fitted.tokens), fitted.parents) == ("_truef", [-1, 0, 1, 2, 3, 0])
    assert tokenizer.decode(grammar.fit_draft(tree, room=2).tokens) == "_trf"


@pytest.mark.parametrize(
    ("schema", "message"),
    [("{", "json_schema"), ({"type": "colour"}, "colour"), ({"const": {1}}, "not JSON")],
)
def test_a_bad_schema_is_named(schema, message):
    with pytest.raises(HVDError, match=message):
        Decoder(tiny_model(), tiny_tokenizer()).generate("a", json_schema=schema)
