"""A bundle's warm cache as it is stored: each part with the owner of the text behind it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from hvd.bundle.warm_cache import WarmCache
from hvd.cache.automaton import Ints
from hvd.cache.retrieval.store import KeyedTokens
from hvd.cache.successors import Successors
from hvd.native.logits import TOP_TOKENS


class RecyclingRows(NamedTuple):
    """Token Recycling's table, with a row for each token that an owner's text holds."""

    tokens: Ints
    ids: Ints
    probabilities: NDArray[np.float32]
    weights: NDArray[np.float32]  # how often the token occurred
    owners: Ints

    def table(self, vocabulary: int) -> Successors:
        """Where several rows are for one token, it takes their weighted mean."""
        table = Successors.empty(vocabulary)
        if len(np.unique(self.tokens)) == len(self.tokens):
            table.record(self.tokens.tolist(), self.ids, self.probabilities)
            return table
        shares = self.weights / np.bincount(self.tokens, self.weights)[self.tokens]
        pairs = self.tokens[:, None].astype(np.int64) * vocabulary + self.ids
        pairs, places = np.unique(pairs.ravel(), return_inverse=True)
        means = np.bincount(places, (self.probabilities * shares[:, None]).ravel())
        tokens, ids = np.divmod(pairs, vocabulary)
        order = np.lexsort((-means, tokens))
        ranks = np.arange(len(tokens)) - np.searchsorted(tokens, tokens)
        best, ranks = order[ranks < TOP_TOKENS], ranks[ranks < TOP_TOKENS]
        table.ids[tokens[best], ranks] = ids[best]
        table.probabilities[tokens[best], ranks] = means[best]
        return table


@dataclass(frozen=True)
class OwnedCache:
    """The arrays of owners hold places in `owners`."""

    owners: Sequence[str]
    outputs: list[Ints]  # oldest first
    output_owners: Ints
    states: KeyedTokens
    state_owners: Ints
    recycling: RecyclingRows

    def of(self, owners: Collection[str], vocabulary: int) -> WarmCache:
        """The cache that the text of these owners alone gives."""
        is_wanted = np.array([owner in owners for owner in self.owners], bool)
        rows = RecyclingRows(*(part[is_wanted[self.recycling.owners]] for part in self.recycling))
        return WarmCache(
            list(compress(self.outputs, is_wanted[self.output_owners])),
            rows.table(vocabulary),
            states=KeyedTokens(*(part[is_wanted[self.state_owners]] for part in self.states)),
        )

    def arrays(self) -> dict[str, NDArray[Any]]:
        return (
            WarmCache(self.outputs, Successors.empty(0), states=self.states).arrays()
            | {f"recycling_{name}": part for name, part in self.recycling._asdict().items()}
            | {"output_owners": self.output_owners, "state_owners": self.state_owners}
        )

    @classmethod
    def from_arrays(
        cls, arrays: dict[str, NDArray[Any]], owners: Sequence[str], vocabulary: int
    ) -> Self:
        """Before format 5, a bundle has one owner and neither owners' arrays nor weights."""
        whole, tokens = WarmCache.from_arrays(arrays, vocabulary), arrays["recycling_tokens"]

        def owners_of(part: str, count: int) -> Ints:
            name = f"{part}_owners"
            places = arrays[name] if len(owners) > 1 else np.zeros(count, np.int32)
            is_known = (places >= 0) & (places < len(owners))
            if places.dtype != np.int32 or places.shape != (count,) or not is_known.all():
                raise ValueError(f"{name} does not name an owner for each row")
            return places

        weights = arrays.get("recycling_weights", np.ones(len(tokens), np.float32))
        if weights.shape != tokens.shape or not (np.isfinite(weights) & (weights > 0)).all():
            raise ValueError("recycling_weights does not hold a weight for each row")
        ids, probabilities = arrays["recycling_ids"], arrays["recycling_probabilities"]
        return cls(
            owners,
            whole.outputs,
            owners_of("output", len(whole.outputs)),
            whole.states,
            owners_of("state", len(whole.states.tokens)),
            RecyclingRows(tokens, ids, probabilities, weights, owners_of("recycling", len(tokens))),
        )
