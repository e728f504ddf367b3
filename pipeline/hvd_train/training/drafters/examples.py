"""Training traces, with the target's hidden states and predictions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hvd.base.files import digest
from hvd.targets.interface import Block
from hvd.targets.model import Model
from hvd_train.common.corpus import is_held_out, read_predictions, read_traces, whole_prompts

_SHORTEST_OUTPUT = 2  # the first token is never drafted


@dataclass(eq=False)
class Example:
    tokens: Tensor  # the prompt, then the output
    top_ids: Tensor  # the target's likeliest tokens at each position of the output
    top_probs: Tensor
    is_held_out: bool
    features: Tensor | None = None


def read_examples(output: Path, max_tokens: int) -> list[Example]:
    """Training prompts only, each once. An output is cut where the whole reaches `max_tokens`."""
    traces = [trace for trace in read_traces(output) if trace.request.split == "train"]
    predictions, examples = read_predictions(output, traces), {}
    for trace, prompt in zip(traces, whole_prompts(t.request for t in traces), strict=True):
        if (kept := min(len(trace.output), max_tokens - len(prompt))) >= _SHORTEST_OUTPUT:
            tokens = torch.from_numpy(np.concatenate([prompt, trace.output[:kept]])).long()
            ids, probabilities = (
                torch.from_numpy(part[:kept]) for part in predictions[trace.request.id]
            )
            examples[digest(prompt.tolist())] = Example(
                tokens, ids, probabilities, is_held_out(trace)
            )
    return [examples[key] for key in sorted(examples)]


def draft_vocabulary(examples: Sequence[Example], vocabulary: int, most: int) -> Tensor:
    """The ids, ascending, that the target is expected to write most often: once at least."""
    expected = torch.zeros(vocabulary)
    for example in examples:
        expected.index_add_(0, example.top_ids.flatten(), example.top_probs.flatten())
    size = min(most, max(2, int((expected >= 1).sum())))
    return expected.argsort(descending=True, stable=True)[:size].sort().values


class Features:
    """The target's hidden states. They are kept up to a budget, and past it computed each time."""

    def __init__(self, model: Model, layers: Sequence[int], budget_bytes: float) -> None:
        self._model = model
        self._layers = layers
        self._free_bytes = budget_bytes

    @torch.inference_mode(False)
    @torch.no_grad()
    def of(self, example: Example) -> Tensor:
        """A row for each token that has both a next token and a label after that."""
        device = self._model.target.device
        if example.features is not None:
            return example.features.to(device)
        with torch.inference_mode(), torch.autocast(device.type, enabled=False):
            session = self._model.target.open(1, len(example.tokens), self._layers)
            hidden = session.verify({0: Block.of(example.tokens[:-2].tolist())})[0].hidden
        assert hidden is not None
        features = hidden.to(torch.bfloat16, copy=True)
        if features.nbytes <= self._free_bytes:
            self._free_bytes -= features.nbytes
            example.features = features.cpu()
        return features


class Batches:
    """Whole examples, about `tokens` output tokens at a time, in a new order each epoch."""

    def __init__(self, examples: Sequence[Example], tokens: int, seed: int) -> None:
        self.epoch: Callable[[], int] = lambda: 0
        self.tokens = sum(len(example.top_ids) for example in examples)
        self._examples = examples
        self._count = min(len(examples), -(-self.tokens // tokens))
        self._seed = seed

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[list[Example]]:
        order = np.random.default_rng([self._seed, self.epoch()]).permutation(len(self._examples))
        for indexes in np.array_split(order, self._count):
            yield [self._examples[index] for index in indexes]
