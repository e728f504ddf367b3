import json

import numpy as np
import pytest
import torch

from hvd import Decoder, HVDError
from hvd.base.settings import METHODS, CacheSettings
from hvd.cache.suffix_cache import Hints, SuffixCache
from hvd.requests.hints import rewritten_results
from hvd.requests.options import Options
from runs import hvd
from tiny import VOCABULARY, stock_greedy, tiny_model, tiny_tokenizer

PROMPT = [3, 1, 4]
FILE = 'def f(x):\n    return "é"\n'


@pytest.fixture(scope="module")
def model():
    return tiny_model(seed=5, initializer_range=0.3)  # it seldom repeats itself


@pytest.mark.parametrize("method", METHODS[:-1])
def test_a_prediction_saves_cycles_and_never_changes_the_output(
    model, predictor, method, cheap_drafts
):
    decoder = Decoder(model, predictor=predictor, method=method, remember=False)
    expected = stock_greedy(model, PROMPT, 200)
    edited = [*expected[:50], 7, 7, 7, 7, 7, 7, *expected[53:120], *expected[128:]]
    plain, right, wrong = (
        decoder.generate(PROMPT, 200, prediction=it) for it in (None, edited, expected[::-1])
    )
    assert plain.token_ids == right.token_ids == wrong.token_ids == expected
    assert (2 * right.stats.cycles < plain.stats.cycles) == (method not in ("greedy", "drafter"))
    assert wrong.stats.cycles < 1.05 * plain.stats.cycles


def test_a_prediction_leaves_nothing_in_the_cache():
    cache = SuffixCache(CacheSettings())
    lookup = cache.open(PROMPT, Hints([10, 11, 12, 13]))
    assert lookup.draft == [10, 11, 12]
    cache.close(lookup)
    assert cache.open([10, 11]).draft == []


def test_a_prediction_may_come_in_any_usual_form(model):
    decoder = Decoder(model, tokenizer := tiny_tokenizer(), method="suffix")
    ids = tokenizer.encode(text := "red cat", add_special_tokens=False)
    parts = [{"type": "text", "text": "red "}, {"type": "text", "text": "cat"}]
    forms = [text, ids, tuple(ids), np.array(ids), torch.tensor([ids])]
    for form in [*forms, *({"type": "content", "content": it} for it in (text, parts))]:
        options = Options(prediction=form)
        assert decoder._prepare(PROMPT, 5, options).request.hints.prediction == ids
    for form in ("", [], "\ud800", "a" * 10**7):
        assert len(decoder.generate(PROMPT, 3, prediction=form).token_ids) == 3


@pytest.mark.parametrize(
    "form", [5, b"cat", ["red", "cat"], [[1, 2]], [1.5], {"text": "a"}, [-1], [VOCABULARY]]
)
def test_a_bad_prediction_is_refused(model, form):
    with pytest.raises(HVDError, match="prediction"):
        Decoder(model, tiny_tokenizer()).generate(PROMPT, 3, prediction=form)


def test_a_predicted_text_needs_a_tokenizer(model):
    with pytest.raises(HVDError, match="as token ids"):
        Decoder(model).generate(PROMPT, 3, prediction="cat")


def test_the_command_takes_a_prediction_from_a_file(finished, tmp_path, monkeypatch):
    seen, stream = [], Decoder.stream
    monkeypatch.setattr(
        Decoder, "stream", lambda *it, **how: seen.append(how) or stream(*it, **how)
    )
    (tmp_path / "old.py").write_bytes(b"\xef\xbb\xbfred\r\ncat")
    given = "--bundle", finished.bundle, "--max-new-tokens", 3, "--prediction", tmp_path / "old.py"
    assert hvd("generate", *given, "Hi").exit_code == 0
    assert seen[0]["prediction"] == "red\ncat"


@pytest.mark.parametrize(
    ("result", "forms"),
    [
        ('     1\tdef f(x):\n     2\t    return "é"\n', "both"),
        ('1→def f(x):\n2→    return "é"\n', "both"),
        ('9: def f(x):\n10:     return "é"\n', "both"),
        (json.dumps({"output": [FILE], "code": 0}), "both"),
        (json.dumps(FILE, ensure_ascii=False), "bare"),
        (FILE, "escaped"),
        ('{"one": "line"}', "none"),
    ],
)
def test_a_tool_result_is_rewritten_in_the_forms_that_the_prompt_lacks(result, forms):
    escaped = 'def f(x):\\n    return \\"é\\"\\n'
    expected = {"both": {FILE, escaped}, "bare": {FILE}, "escaped": {escaped}, "none": set()}
    messages = [{"role": "user", "content": "a\nb"}, {"role": "tool", "content": result}]
    assert set(rewritten_results(messages)) == expected[forms]


def test_the_cache_drafts_a_tool_result_as_an_agent_writes_it_back(model):
    decoder = Decoder(model, tokenizer := tiny_tokenizer(), method="suffix")
    messages = [{"role": "user", "content": "Fix it."}, {"role": "tool", "content": FILE}]
    request = decoder._prepare(messages, 5, Options()).request
    lookup = decoder._tenant.cache.open(request.tokens, request.hints)
    lookup.extend(tokenizer.encode("def f(x):\\n", add_special_tokens=False))
    assert tokenizer.decode(lookup.draft).startswith("    return")


def test_an_agent_that_writes_patches_gets_its_files_as_lines_of_one():
    patch = "*** Begin Patch\n@@\n a\n-b\n+c\n*** End Patch"
    call = {"function": {"name": "apply_patch", "arguments": json.dumps({"input": patch})}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "x\ny"}]
    quoted = {"a\\n c\\n ", "a\\n-c\\n-", "x\\n y", "x\\n-y"}
    assert set(rewritten_results(messages)) == quoted | {"a\nc\n", "a\\nc\\n", "x\\ny"}


def test_only_the_newest_results_are_rewritten():
    messages = [{"role": "tool", "content": f"{n}\n" * 10_000} for n in range(9)]
    assert {form[0] for form in rewritten_results(messages)} == {"6", "7", "8"}


def test_a_predicted_token_that_the_model_lacks_is_left_out(model):
    tokenizer = tiny_tokenizer(extra=[f"<{number}>" for number in range(VOCABULARY)])
    decoder, lacking = Decoder(model, tokenizer, method="suffix"), f"<{VOCABULARY - 1}>"
    hints = decoder._prepare(PROMPT, 5, Options(prediction=f"{lacking}cat")).request.hints
    assert hints.prediction == tokenizer.encode("cat", add_special_tokens=False)


def test_one_long_result_keeps_to_the_limit_in_all_its_forms():
    call = {"function": {"name": "apply_patch", "arguments": "@@\n a\n-b"}}
    result = "".join(f"{number}\tline\n" for number in range(20_000))
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
    assert 60_000 < sum(map(len, rewritten_results(messages))) < 66_000
