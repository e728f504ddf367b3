"""What the text model adds to a node's candidates: tokens of its own, and its opinion of all."""

import math

from hvd.base.jit import Record, kernel
from hvd.cache.automaton import NONE
from hvd.cache.features import Floats, named_columns, odds_feature
from hvd.cache.text_model import is_word, offered_tokens, score_words, token_chance, word_chance
from hvd.native.arrays import place_of
from hvd.native.vectors import WIDTH, any_above, load, splat

TEXT_FEATURES = (
    "has_text_model",
    "text_odds",
    "text_word_odds",  # if the hint is not copied; for a rare token, those of all rare tokens
    "text_rival_odds",  # of the likeliest other token that another source offers
    "text_is_rare",
    "text_copy_odds",
)
_AT = named_columns(TEXT_FEATURES)
_MOST_OWN = 8
_LEAST_LEFT = 2.0  # times the least chance; its words share what the other candidates leave


@kernel
def rate_by_text(model: int, memory: Record, candidate: Record) -> None:
    candidate.as_word = word_chance(model, memory, candidate.token)
    candidate.is_rare = not is_word(model, candidate.token)
    as_word = 0.0 if candidate.is_rare else candidate.as_word
    candidate.text_chance = token_chance(memory, candidate.token, as_word)


@kernel
def offer_from_text(
    found: Record, count: int, model: int, memory: Record, least: float, scratch: Floats
) -> int:
    """Adds its likeliest words from the chance `least` up. Returns the number of candidates."""
    left, first, most = 1.0, count, min(len(found), count + _MOST_OWN)
    for number in range(count):
        left -= found[number].text_chance
    if left < _LEAST_LEFT * least or first == most:
        return count
    score_words(model, memory, scratch)
    tokens, floor = offered_tokens(model), math.log(least * (1 + memory.copy))
    for start in range(0, len(tokens), WIDTH):
        if not any_above(load(place_of(scratch) + start), splat(floor)):
            continue
        for word in range(start, min(len(tokens), start + WIDTH)):
            is_new = scratch[word] > floor
            for number in range(first if is_new else 0):
                is_new &= found[number].token != tokens[word]
            if is_new:  # until they are rated, its own are sorted by their logits
                place, count = min(count, most - 1), min(count + 1, most)
                while place > first and found[place - 1].as_word < scratch[word]:
                    found[place].token = found[place - 1].token
                    found[place].as_word = found[place - 1].as_word
                    place -= 1
                found[place].token, found[place].as_word = tokens[word], scratch[word]
                if count == most:
                    floor = found[most - 1].as_word
    for number in range(first, count):
        found[number].offer, found[number].is_own = NONE, True
        rate_by_text(model, memory, found[number])
    return count


@kernel
def describe_by_text(out: Floats, memory: Record, candidate: Record, rival: float) -> None:
    out[_AT.has_text_model], out[_AT.text_is_rare] = 1, candidate.is_rare
    out[_AT.text_odds] = odds_feature(candidate.text_chance)
    out[_AT.text_word_odds] = odds_feature(candidate.as_word)
    out[_AT.text_rival_odds] = odds_feature(rival)
    out[_AT.text_copy_odds] = odds_feature(token_chance(memory, memory.hint, 0.0))
