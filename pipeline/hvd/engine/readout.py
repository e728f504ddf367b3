"""Reads what the host needs off the logits of a pass, with one wait for all its rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hvd.base.transfers import to_host
from hvd.base.tree import Tree
from hvd.cache.retrieval.store import KEY_BITS, MOST_OF_PROMPT, KeyedTokens, Keys
from hvd.native.logits import Predictions, best_tokens, top_on_device
from hvd.requests.request import Request
from hvd.targets.interface import Block, Scores


class Readout(NamedTuple):
    choices: list[int]  # the target's token after each of the tree's first nodes
    predictions: Predictions | None  # after every node
    keys: Keys | None  # of the states after the last unseen tokens, and then after every node
    peaks: Sequence[float] = ()  # each node's highest logit, if they lie on a device

    def keys_along(
        self, tree: Tree, path: Sequence[int], tokens: Sequence[int], end: int
    ) -> KeyedTokens:
        """Of the tokens that the pass has settled, which are the last before `end`."""
        assert self.keys is not None
        unseen = len(self.keys) - len(tree)
        keys = self.keys[[*range(unseen), *(unseen + node for node in path)]]
        return KeyedTokens(np.array(tokens[end - len(keys) : end], np.int32), keys)


def read_out(
    requests: Mapping[int, Request],
    blocks: Mapping[int, Block],
    scores: Mapping[int, Scores],
    with_predictions: bool,
    key_columns: int,
) -> dict[int, Readout]:
    """Only `requests` choose tokens. Keys come from so many of the hidden states' last columns."""
    logits = {row: scores[row].logits for row in blocks}
    wanted = [
        requests[row].choose_ahead(block.tree, logits[row])
        if row in requests
        else best_tokens(logits[row])
        for row, block in blocks.items()
    ]
    for row, block in blocks.items() if key_columns else ():
        hidden = scores[row].hidden
        assert hidden is not None
        wanted.append(signs_of(hidden[-len(block.tree) - MOST_OF_PROMPT :, -key_columns:]))
    on_device = not next(iter(logits.values())).is_cpu
    if on_device:
        wanted.append(torch.cat([each.amax(1) for each in logits.values()]).float())
    if with_predictions:
        wanted += top_on_device(torch.cat([*logits.values()]))
    arrays, readouts, end, of_all = to_host(wanted), {}, 0, None
    if with_predictions:  # a tenant keeps them, so it must not get the NaN of a rejected node
        chances, ids = arrays.pop(), arrays.pop()
        of_all = Predictions(ids, np.fmax(chances, 0))
    for number, (row, block) in enumerate(blocks.items()):
        first, end = end, end + len(block.tree)
        predictions = of_all and of_all.rows(slice(first, end))
        keys = as_keys(arrays[len(blocks) + number]) if key_columns else None
        peaks = arrays[-1][first:end].tolist() if on_device else ()
        readouts[row] = Readout(arrays[number].tolist(), predictions, keys, peaks)
    return readouts


def signs_of(states: torch.Tensor) -> torch.Tensor:
    """From both taps side by side, on their device, in a type that `to_host` takes."""
    signs = (states.view(len(states), 2, -1)[:, :, : KEY_BITS // 2] > 0).flatten(1)
    if signs.shape[1] < KEY_BITS:
        signs = signs.repeat(1, -(-KEY_BITS // signs.shape[1]))[:, :KEY_BITS].contiguous()
    return signs.view(torch.int32)


def as_keys(signs: np.ndarray) -> Keys:
    return np.packbits(signs.view(np.uint8), 1).view(np.int64)
