"""Loads the drafters and the cache that a bundle names."""

from dataclasses import replace
from functools import partial
from typing import Any

from hvd.base.settings import CacheSettings, DraftSettings
from hvd.bundle.predictor import Predictor
from hvd.bundle.warm_cache import WarmCache
from hvd.drafters.companion import CompanionDrafter
from hvd.drafters.kinds import find_drafter
from hvd.engine.runtime import Runtime
from hvd.targets.model import Model


def load_runtime(
    model: Model,
    tokenizer: Any = None,
    predictor: Predictor | None = None,
    drafter: DraftSettings | None = None,
) -> Runtime:
    """`drafter` replaces the bundle's."""
    cache, warm, companion = CacheSettings(), WarmCache.empty(model.vocabulary), None
    if predictor:
        predictor.check_tokens(model.vocabulary, tokenizer)
        bundle = predictor.bundle
        warm = bundle.warm_cache(model.vocabulary)
        warm = replace(warm, drafter_savings=None) if drafter else warm
        cache, drafter = bundle.manifest.cache, drafter or bundle.drafter()
        if profile := bundle.manifest.sv:
            companion = partial(CompanionDrafter.load, profile, model, tokenizer)
    fallback = find_drafter(drafter or DraftSettings()).load(model, tokenizer)
    return Runtime(model, fallback, cache, warm, tokenizer, companion)
