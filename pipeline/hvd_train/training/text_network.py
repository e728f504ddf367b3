"""The text model as a torch module. `hvd/cache/text_model.py` explains it, and runs it live."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from hvd.cache.text_model import EMBEDDING, FIRST_WORD, RARE, SITUATIONS

State = tuple[Tensor, Tensor]

# The columns of a position. COPIED says whether the hint is the next token, if there is a hint.
PREVIOUS, HINTED, SITUATION, NEXT, COPIED = range(5)
NO_HINT = -1


class TextNetwork(nn.Module):
    def __init__(self, counts: Tensor, width: int) -> None:
        """`counts` says how often each word stands in the training outputs."""
        super().__init__()
        sizes = len(counts), len(counts), SITUATIONS, len(counts)
        self.previous, self.hinted, self.situations, self.outputs = (
            nn.Parameter(0.05 * torch.randn(size, EMBEDDING)) for size in sizes
        )
        self.lstm = nn.LSTM(EMBEDDING, width, batch_first=True)
        self.projection = nn.Linear(width, EMBEDDING)
        self.outputs.data[:, -1] = ((counts + 0.1) / counts.sum()).log()

    def forward(self, positions: Tensor, state: State | None) -> tuple[Tensor, Tensor, State]:
        """From [streams, steps, columns]: minus each next token's log chance, and the log sums."""
        columns = positions.long().unbind(-1)
        embed = nn.functional.embedding
        inputs = embed(columns[PREVIOUS], self.previous) + embed(columns[HINTED], self.hinted)
        inputs = inputs + embed(columns[SITUATION], self.situations)
        hidden, state = self.lstm(inputs, state)
        projected = self.projection(hidden).flatten(0, 1)
        queries, boosts = pad(projected[:, :-1], (0, 1), value=1.0), projected[:, -1]
        hinted, wanted, copied = (columns[it].flatten() for it in (HINTED, NEXT, COPIED))
        sums = _LogSums.apply(queries, self.outputs)  # type: ignore[no-untyped-call]
        copy = (queries * embed(hinted, self.outputs)).sum(1) + boosts
        copy = copy.masked_fill(copied == NO_HINT, -30.0)
        word = (queries * embed(wanted, self.outputs)).sum(1)
        # A rare token that is copied must not get the chance of all rare tokens too.
        with_copy = torch.where(wanted == RARE, copy, torch.logaddexp(word, copy))
        return sums + softplus(copy - sums) - torch.where(copied == 1, with_copy, word), sums, state

    def arrays(self, tokens: NDArray[np.int32]) -> dict[str, NDArray[Any]]:
        assert FIRST_WORD + len(tokens) == len(self.outputs)
        own = {name: it.detach().cpu() for name, it in self.named_parameters()}
        own["gates.weight"] = torch.cat([own.pop(f"lstm.weight_{it}_l0") for it in ("ih", "hh")], 1)
        own["gates.bias"] = own.pop("lstm.bias_ih_l0") + own.pop("lstm.bias_hh_l0")
        return {name: it.numpy() for name, it in own.items()} | {"tokens": tokens}


class _LogSums(torch.autograd.Function):
    """The log of each query's sum over all words. Autograd would pass over the logits six times."""

    @staticmethod
    def forward(context: Any, queries: Tensor, words: Tensor) -> Tensor:
        exponentials = (queries @ words.T).clamp_(max=60).exp_()  # the sums stay near 1
        sums = exponentials.sum(1)
        context.save_for_backward(queries, words, exponentials, sums)
        return sums.log()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        queries, words, exponentials, sums = context.saved_tensors
        scale = (gradients[0] / sums)[:, None]
        return exponentials @ words * scale, exponentials.T @ (queries * scale)
