"""A smaller model with the target's tokenizer, drafting a greedy chain."""

from collections.abc import Sequence

from hvd.models import Model
from hvd.targets.interface import Block, Scores
from hvd.tree import Tree

# Each drafted token costs a pass, which a chain this unlikely will not repay.
_LEAST_CHANCE = 0.3
_FIRST_ROOM = 1024


class SmallModel:
    taps = ()

    def __init__(self, model: Model, target_vocabulary: int, draft_tokens: int) -> None:
        self.model = model
        # Models that share a tokenizer may still pad their embeddings differently.
        self.vocabulary = min(model.vocabulary, target_vocabulary)
        self.draft_tokens = draft_tokens

    def open(self, remember: bool) -> "SmallModelDrafting":
        return SmallModelDrafting(self)


class SmallModelDrafting:
    def __init__(self, drafter: SmallModel) -> None:
        self._drafter = drafter
        self._session = drafter.model.target.open(1, _FIRST_ROOM)
        self._guesses: list[int] = []  # the session's last tokens, which were not yet committed

    def propose(self, tokens: Sequence[int], max_depth: int) -> Tree:
        drafter, session = self._drafter, self._session
        depth = min(max_depth, drafter.draft_tokens, drafter.model.room_after(len(tokens)))
        if depth < 1:
            return Tree.chain(tokens[-1])
        self._forget_wrong_guesses(tokens)
        *unseen, token = (
            min(seen, drafter.vocabulary - 1) for seen in tokens[session.lengths[0] :]
        )
        draft: list[int] = []
        chance = 1.0
        while len(draft) < depth and chance >= _LEAST_CHANCE:
            logits = session.verify([Block(unseen, Tree.chain(token))]).logits
            session.keep([[0]])
            probability, best = logits[0, : drafter.vocabulary].float().softmax(0).max(0)
            unseen, token = [], int(best)
            chance *= float(probability)
            draft.append(token)
        self._guesses = draft[:-1]
        return Tree.chain(tokens[-1], draft, "drafter")

    def _forget_wrong_guesses(self, tokens: Sequence[int]) -> None:
        start = self._session.lengths[0] - len(self._guesses)
        right = 0
        for guess, token in zip(self._guesses, tokens[start:-1], strict=False):
            if guess != token:
                break
            right += 1
        self._session.rewind(len(self._guesses) - right)

    def observe(self, block: Block, scores: Scores, path: Sequence[int]) -> None:
        """It needs only the tokens, which `propose` is given."""
