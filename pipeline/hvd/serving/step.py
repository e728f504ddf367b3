"""What the proposer is told of a step of the server."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hvd.cache.automaton import Ints
from hvd.native.logits import Predictions

# Runs the EAGLE3 head for so many tokens, and gives each row's tokens and their probabilities.
# At depth 0, the head only catches up with the step.
RunHead = Callable[[int], tuple[list[list[int]], list[list[float]]]]


class BatchRow(NamedTuple):
    """One request of the batch."""

    name: str
    tokens: Ints  # its prompt and output, with those that this step gave
    gained: int  # how many those are; none while its prompt is being read
    draft: Sequence[int]  # what this step verified
    scheduled: int  # the tokens that it read: a part of the prompt, or one and the draft
    max_length: int
    is_sampled: bool


class Step(NamedTuple):
    rows: Sequence[BatchRow]
    # Finds the target's likeliest tokens, and their probabilities, after each row's last old
    # token and after each of its draft tokens.
    predictions: Callable[[], Predictions]
