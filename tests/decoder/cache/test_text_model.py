import random

import numpy as np
import pytest
import torch

from hvd.base.settings import CacheSettings
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.sources import CandidateSources
from hvd.cache.successors import Successors
from hvd.cache.suffix_cache import Reading, SuffixCache
from hvd.cache.text_model import FIRST_WORD, TextModel, words_of
from hvd_train.replay.paths import PathReader
from hvd_train.training.text_model import positions_of
from hvd_train.training.text_network import TextNetwork
from naive_cache import CLASSES, repetitive

WORDS = np.int32([5, 0, 3, 1, 6, 2])  # of a vocabulary of 8


def random_network(width=32):
    """Its weights are bfloat16 numbers, as the kernels hold them."""
    torch.manual_seed(0)
    network = TextNetwork(torch.ones(FIRST_WORD + len(WORDS)), width).requires_grad_(False)
    for weight in network.parameters():
        weight.data = (weight + 0.2 * torch.randn_like(weight)).bfloat16().float()
    network.outputs[:, -1] -= 2
    return network


def opened(prompt, model):
    return SuffixCache(CacheSettings()).open(prompt, reading=Reading(False, model))


@pytest.mark.parametrize("width", [16, 128, 256])
def test_the_kernel_holds_the_state_that_training_does(width):
    rng, network = random.Random(width), random_network(width)
    prompt = repetitive(rng, 40, 8)
    output = np.int32(repetitive(rng, 30, 8, prompt))
    positions = positions_of(output, opened(prompt, None).replay_hints(output), words_of(WORDS))
    lookup, state = opened(prompt, TextModel(network.arrays(WORDS), 8)), None
    for position, token in zip(positions, output.tolist(), strict=True):
        *_, state = network(position[None, None], state)
        memory = lookup.state["text"][0]
        assert memory["hidden"][:width] == pytest.approx(state[0].flatten().numpy(), abs=1e-4)
        query = network.projection(state[0]).flatten().numpy()
        assert memory["query"] == pytest.approx([*query[:-1], 1], abs=1e-3)
        lookup.extend([token])


def test_a_draft_sees_what_the_same_committed_tokens_would_show():
    model, prompt, path = (
        TextModel(random_network().arrays(WORDS), 8),
        [7, 4, 5, 0, 3, 1, 7, 4],
        [5, 0, 3],
    )
    column, depth = map(CANDIDATE_FEATURES.index, ("text_word_odds", "depth"))
    sources = CandidateSources(opened(prompt, model), Successors.empty(8), CLASSES)
    features, is_right, _ = PathReader()(sources, path)
    sources.lookup.extend(path[:1])
    later, is_right_later, _ = PathReader()(sources, path[1:2])
    drafted = features[is_right & (features[:, depth] == 1), column]
    assert drafted > 0 and drafted == pytest.approx(later[is_right_later, column])


def test_it_offers_a_word_that_stands_nowhere_else():
    arrays = random_network().arrays(WORDS)
    arrays["outputs"][:] = 0
    arrays["outputs"][:, -1] = np.log([0.001, 0.001, 0.001, 0.001, 0.001, 0.001, 0.9, 0.001])
    for model, expected in ((TextModel(arrays, 8), [True]), (None, [])):
        sources = CandidateSources(opened([7, 4], model), Successors.empty(8), CLASSES)
        assert PathReader()(sources, [6])[1].tolist() == expected


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tokens", lambda it: it + 3),
        ("tokens", lambda it: -it),
        ("tokens", lambda it: it[:-1]),
        ("outputs", lambda it: it * np.nan),
        ("gates.weight", lambda it: it[:, 1:]),
    ],
)
def test_arrays_that_the_kernels_would_overrun_are_refused(name, change):
    arrays = random_network().arrays(WORDS)
    with pytest.raises(ValueError, match=r"tokens|finite array"):
        TextModel(arrays | {name: change(arrays[name])}, 8)
