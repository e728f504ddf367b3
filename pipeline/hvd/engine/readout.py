"""Reads what the host needs off the logits of a pass, with one wait for all its rows."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from hvd.base.transfers import to_host
from hvd.native.logits import Predictions, top_on_device
from hvd.requests.request import Request
from hvd.targets.interface import Block, Scores


class Readout(NamedTuple):
    choices: list[int]  # the target's token after each of the tree's first nodes
    predictions: Predictions | None  # after every node


def read_out(
    requests: Mapping[int, Request],
    blocks: Mapping[int, Block],
    scores: Mapping[int, Scores],
    with_predictions: bool,
) -> dict[int, Readout]:
    logits = {row: scores[row].logits for row in blocks}
    wanted = [requests[row].choose_ahead(blocks[row].tree, logits[row]) for row in blocks]
    if with_predictions:
        wanted += top_on_device(torch.cat([*logits.values()]))
    arrays, readouts, end = to_host(wanted), {}, 0
    of_all = Predictions(*arrays[-2:]) if with_predictions else None
    for (row, block), choices in zip(blocks.items(), arrays, strict=False):
        first, end = end, end + len(block.tree)
        readouts[row] = Readout(choices.tolist(), of_all and of_all.rows(slice(first, end)))
    return readouts
