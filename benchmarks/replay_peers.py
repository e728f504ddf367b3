"""Other drafters for replay.py. Each follows one call at a time, under several settings at once."""

import time
from collections import Counter, defaultdict
from itertools import product

import numba
import numpy as np

from hvd.base.constants import SERVED_DRAFT_TOKENS as MOST
from hvd.base.tree import Tree
from hvd_train.common.corpus import whole_prompts
from hvd_train.evaluate.estimate.serving import VLLM_OUTPUTS


def play(peer, traffic, settings):
    """By setting, a row for each scored call: its steps, its drafted tokens and its seconds."""
    turns = defaultdict(list)
    for trace in traffic.scored:
        turns[trace.request.conversation].append(trace.request)
    prompts = {name: whole_prompts(requests) for name, requests in turns.items()}
    for trace in traffic.earlier:
        peer.remember(trace)
    calls = []
    for trace, is_scored in traffic.later:
        if is_scored:
            calls.append(_walk(peer, next(prompts[trace.request.conversation]), trace, settings))
        else:
            peer.remember(trace)
    return dict(zip(settings, np.array(calls).transpose(1, 0, 2), strict=True))


def _walk(peer, prompt, trace, settings):
    """The prompt's pass gives the first token, with no draft."""
    tokens, output = np.concatenate([prompt, trace.output]), trace.output.tolist()
    reached, known = [1] * len(settings), 0
    counts = np.tile([1.0, 0, 0], (len(settings), 1))
    peer.begin(prompt)
    while (at := min(reached)) < len(output):
        started = time.thread_time()
        peer.take(output[known:at])
        counts[:, 2] += time.thread_time() - started
        known = at
        for number in (number for number, place in enumerate(reached) if place == at):
            started = time.thread_time()
            draft, parents = peer.draft(tokens[: len(prompt) + at], *settings[number])
            counts[number] += 1, len(draft), time.thread_time() - started
            parents = range(len(draft)) if parents is None else [it + 1 for it in parents]
            reached[number] += len(Tree([0, *draft], [-1, *parents]).path_along(output[at:]))
    peer.take(output[known:])
    peer.end(trace)
    return counts


class PromptLookup:
    """vLLM's `ngram`: what followed the first occurrence of the longest match in the request."""

    SETTINGS = tuple(product((1, 2, 3), (4, 8, 16)))  # the shortest and the longest match

    def draft(self, tokens, shortest, longest):
        length, end = _longest_match(tokens, longest, False)
        return tokens[end : end + MOST * (length >= shortest)].tolist(), None

    def remember(self, trace):
        pass

    def begin(self, prompt):
        pass

    def take(self, tokens):
        pass

    def end(self, trace):
        self.remember(trace)


@numba.njit
def _longest_match(tokens, most, takes_latest):
    """Of the text's end with an earlier place in it. Returns its length, and where it ends."""
    best, found, last = 0, 0, len(tokens) - 1
    for end in range(1, len(tokens)):
        if tokens[end - 1] == tokens[last]:
            length = 1
            while length < min(most, end) and tokens[end - 1 - length] == tokens[last - length]:
                length += 1
            if length + takes_latest > best:
                best, found = length, end
    return best, found


class GpuSuffix(PromptLookup):
    """A model of `suffix` in vLLM 0.36, from reading its source. No keys collide here.

    It keeps the last million tokens of outputs. A key of two or four tokens has eight slots, and an
    output writes to the slot of its number. The places in those slots vote on the draft.
    """

    DEFAULT, SETTINGS = (8,), ((8,), (MOST,))  # draft tokens
    _DEPTH, _RING, _SLOTS, _KEYS, _OF_PROMPT = 24, 2**20, 8, (2, 4), 3

    def __init__(self):
        self._corpus, self._outputs, self._slots = [-1], 0, defaultdict(dict)

    def remember(self, trace):
        text = [*trace.request.prompt_ids[-self._OF_PROMPT :].tolist(), *trace.output.tolist()]
        for size in self._KEYS:
            for at in range(size, len(text)):
                key = tuple(text[at - size : at])
                self._slots[key][self._outputs % self._SLOTS] = len(self._corpus) + at
        self._corpus += [*text, -1]
        self._outputs += 1

    def draft(self, tokens, most):
        own, end = _longest_match(tokens, self._DEPTH, True)
        tail, oldest = tokens[-self._DEPTH :].tolist(), len(self._corpus) - self._RING
        slots = (self._slots.get(tuple(tail[-size:]), {}).values() for size in self._KEYS)
        places = sorted({it for some in slots for it in some if it >= oldest}, reverse=True)
        matches = {place: self._match(tail, place) for place in places}
        votes = (
            (*self._vote([it for it in places if matches[it] >= length], most), length)
            for length in set(matches.values())
        )
        _, chain, length = max(votes, key=lambda it: (it[0], it[2]), default=(0, [], 0))
        return chain if length > own else tokens[end : end + most * (own > 0)].tolist(), None

    def _match(self, tail, place):
        length = 0
        while length < len(tail) and self._corpus[place - 1 - length] == tail[-1 - length]:
            length += 1
        return length

    def _vote(self, places, most):
        """The chain's score, and the chain. Ties go to the first of `places`."""
        voters, votes, chain = len(places), 0, []
        while len(chain) < most:
            next_tokens = [self._corpus[place + len(chain)] for place in places]
            if not (counts := Counter(token for token in next_tokens if token >= 0)):
                break
            chain.append(max(counts, key=counts.get))
            places = [
                it for it, token in zip(places, next_tokens, strict=True) if token == chain[-1]
            ]
            votes += len(places)
        return votes / voters, chain


class Arctic:
    """ArcticInference's own suffix cache, which `suffix` in vLLM 0.33 runs."""

    DEFAULT_DEPTH, DEFAULT = 24, (24, 1, 0.1, False)
    # The most tokens, their factor, the least probability, and whether it drafts trees.
    BEST_DEPTH, SETTINGS = 64, tuple(product([MOST], (1, 4, 32), (0.1, 0.01), (False, True)))

    def __init__(self, depth, outputs=VLLM_OUTPUTS):
        from arctic_inference.suffix_decoding import SuffixDecodingCache

        self._cache, self._depth, self._call = SuffixDecodingCache(depth, outputs), depth, 0

    def draft(self, tokens, most, factor, least, branches):
        context = tokens[-self._depth :]
        draft = self._cache.speculate(self._call, context, most, factor, 0, least, branches)
        return draft.token_ids, draft.parents

    def remember(self, trace):
        self.begin([])
        self.take(trace.output.tolist())
        self.end(trace)

    def begin(self, prompt):
        self._call += 1
        self._cache.start_request(self._call, prompt)

    def take(self, tokens):
        self._cache.add_active_response(self._call, tokens)

    def end(self, trace):
        self._cache.stop_request(self._call)
