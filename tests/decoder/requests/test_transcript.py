"""A seeded property test: a stream joins to the tokenizer's decoding, wherever the tokens end."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from hvd.requests.transcript import Transcript

BYTES = [f"<0x{byte:02X}>" for byte in "é日 a".encode()]
SENTENCEPIECE = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
KINDS = {
    "bytes": (["a", "Ġ", "Ġa", "Ã", "©", "æ", "Ĺ¥", "©æ", "ï¿½"], decoders.ByteLevel()),
    "byte fallback": (
        ["a", "▁", "▁a", "▁▁", *BYTES],
        decoders.Sequence([*SENTENCEPIECE, decoders.Strip(" ", 1, 0)]),
    ),
    "metaspace": (["a", "▁", "▁a", "▁.", "▁n", "'", "t", "▁'", "s"], decoders.Metaspace()),
    "word pieces": (["a", "##a", ".", "n", "'", "##'", "##t", "s", "re"], decoders.WordPiece()),
}


@pytest.mark.parametrize("cleans_up", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_settled_text_never_changes_and_ends_as_the_decoding(kind, cleans_up):
    pieces, decoder = KINDS[kind]
    vocabulary = {piece: number for number, piece in enumerate([*pieces, "<s>"])}
    backend = Tokenizer(models.WordLevel(vocabulary, "<s>"))
    backend.decoder = decoder
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", clean_up_tokenization_spaces=cleans_up
    )
    rng = random.Random(0)
    for _ in range(300):
        # The last id is one of those that pad a model's vocabulary.
        tokens = rng.choices(range(len(vocabulary) + 1), k=rng.randint(1, 10))
        whole, transcript = (
            tokenizer.decode(tokens, skip_special_tokens=True),
            Transcript(tokenizer, []),
        )
        for end in range(len(tokens)):
            transcript.add(tokens[: end + 1])
            assert whole.startswith(transcript.text), tokenizer.convert_ids_to_tokens(tokens)
        transcript.finish()
        assert transcript.text == whole, tokenizer.convert_ids_to_tokens(tokens)


@pytest.mark.parametrize("before", [["a"], ["<0xC3>", "<0xA9>"]])
def test_a_continued_text_keeps_its_first_space(before):
    vocabulary = {token: id_ for id_, token in enumerate(["▁b", *before])}
    pieces = Tokenizer(models.BPE(vocabulary, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    pieces.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces)
    transcript = Transcript(tokenizer, [], before=[vocabulary[token] for token in before])
    transcript.add([0])
    assert (tokenizer.decode([0]), transcript.text) == ("b", " b")
