"""The decoder that applications call."""

import operator
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from hvd.allocator import Allocator
from hvd.cache.suffix_cache import SuffixCache
from hvd.chat import Chat, Message
from hvd.costs import pass_costs
from hvd.drafters.select import make_drafter
from hvd.engine import Engine
from hvd.errors import HVDError
from hvd.loading import load_model, load_tokenizer
from hvd.models import Model
from hvd.policies import Policy, make_policy
from hvd.predictor import Predictor
from hvd.results import Result, Stats
from hvd.settings import CacheSettings, DraftSettings
from hvd.targets.interface import Drafts

Prompt = str | Sequence[Message] | Sequence[int]


class Decoder:
    """Generates what `model.generate(do_sample=False)` does, in fewer passes of the model.

    Args:
        model: A transformers causal language model. It is not changed.
        tokenizer: Needed for text and chat prompts, and for `Result.text`.
        predictor: From `Predictor.load`. It brings its bundle's warm cache and drafter along.
        drafter: The folder or hub id of an EAGLE3 head or a smaller model. By default, the
            bundle's, or else Token Recycling.
        method: greedy, drafter, suffix, frequency_hybrid, hvd or hvd_tree. By default, the one
            that won the bundle's validation; hvd if you give a drafter or a threshold.
        threshold: Replaces the tuned threshold of frequency_hybrid or hvd.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        predictor: Predictor | None = None,
        drafter: str | Path | None = None,
        method: str | None = None,
        threshold: float | None = None,
    ) -> None:
        if predictor is not None and not isinstance(predictor, Predictor):
            raise HVDError("predictor is not a Predictor; pass predictor=Predictor.load(DIR).")
        manifest = predictor.bundle.manifest if predictor else None
        if method is None:
            method = manifest.method if manifest else "frequency_hybrid"
            if manifest and (drafter is not None or threshold is not None):
                method = "hvd"
        self._policy = make_policy(method, predictor, threshold)
        self._chat = None
        if tokenizer is not None:
            self._chat = Chat(tokenizer, manifest.template_options if manifest else None)
        self._engine = build_engine(Model(model), tokenizer, predictor, drafter)
        if self._policy.merges_sources:
            self._engine.allocator()  # so that no request waits for it
        self._lock = threading.Lock()

    @classmethod
    def from_pretrained(
        cls,
        bundle: str | Path,
        *,
        model: str | Path | None = None,
        device: str = "auto",
        dtype: str | None = None,
        drafter: str | Path | None = None,
        method: str | None = None,
        threshold: float | None = None,
    ) -> Self:
        """Load a bundle and the target that it names, or `model` if the target has moved."""
        predictor = Predictor.load(bundle)
        target = predictor.bundle.manifest.target
        name, revision = (str(model), None) if model else (target.model, target.revision)
        tokenizer = load_tokenizer(name, revision)
        predictor.check_tokens(target.vocab_size, tokenizer)
        return cls(
            load_model(name, dtype or target.dtype, device, revision),
            tokenizer,
            predictor=predictor,
            drafter=drafter,
            method=method,
            threshold=threshold,
        )

    def generate(self, prompt: Prompt, max_new_tokens: int = 256) -> Result:
        """Text is continued as it stands; chat messages go through the chat template."""
        ids = self._encode(prompt)
        with self._lock:
            result = run_request(self._engine, ids, max_new_tokens, self._policy)
        if self._chat is None:
            return result
        text = self._chat.tokenizer.decode(result.token_ids, skip_special_tokens=True)
        return replace(result, text=text)

    def _encode(self, prompt: Any) -> list[int]:
        if hasattr(prompt, "tolist"):
            prompt = (prompt[0] if prompt.ndim == 2 and len(prompt) == 1 else prompt).tolist()
        if isinstance(prompt, str):
            return self._need_chat().encode_text(prompt) if prompt else []
        if isinstance(prompt, Sequence) and all(isinstance(token, Integral) for token in prompt):
            return [operator.index(token) for token in prompt]
        if isinstance(prompt, Sequence) and all(isinstance(turn, Mapping) for turn in prompt):
            return self._need_chat().encode_messages(prompt)
        raise HVDError("Give one prompt: text, a list of chat messages, or a list of token ids.")

    def _need_chat(self) -> Chat:
        if self._chat is None:
            raise HVDError("This decoder has no tokenizer; pass it one, or give token ids.")
        return self._chat


def build_engine(
    model: Model, tokenizer: Any, predictor: Predictor | None, drafter: str | Path | None = None
) -> Engine:
    settings, drafting, warm = CacheSettings(), DraftSettings(), None
    if predictor:
        predictor.check_tokens(model.vocabulary, tokenizer)
        bundle = predictor.bundle
        settings, drafting = bundle.manifest.cache, bundle.drafter()
        warm = bundle.warm_cache(model.vocabulary)
    if drafter is not None:
        drafting = DraftSettings(model=str(drafter))

    @cache
    def allocator() -> Allocator:
        assert predictor and warm
        branches = model.target.drafts == Drafts.TREES
        return predictor.allocator(warm.successors, pass_costs(model), branches)

    return Engine(
        model,
        SuffixCache(settings, warm.outputs if warm else ()),
        make_drafter(drafting, model, tokenizer, warm.successors if warm else None),
        allocator,
    )


def run_request(
    engine: Engine,
    prompt: Sequence[int],
    max_new_tokens: int,
    policy: Policy,
    remember: bool = True,
) -> Result:
    started = time.perf_counter()
    cycles = list(engine.decode(prompt, max_new_tokens, policy, remember))
    stats = Stats.of(cycles, time.perf_counter() - started)
    token_ids = [token for cycle in cycles for token in cycle.tokens]
    return Result(token_ids, None, cycles[-1].finish_reason or "length", stats)
