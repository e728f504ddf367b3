"""Random weights in a real model's shape, with drafters and predictors to match.

Their settings are plain namespaces, since a GPU's machine may lack pydantic.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from hvd.allocation.measured_costs import measure_costs
from hvd.allocation.paper_rule import PaperRule
from hvd.allocation.policy import Policy
from hvd.allocation.tree_allocator import TreeAllocator
from hvd.base.constants import PAPER_THRESHOLD
from hvd.bundle.mlp import Network, PayoffPredictor
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.features import FEATURE_NAMES
from hvd.drafters.companion import CompanionDrafter
from hvd.drafters.draft_model import DraftModel
from hvd.drafters.eagle3.drafter import Eagle3
from hvd.drafters.eagle3.head import Eagle3Head, weight_shapes
from hvd.drafters.recycling import TokenRecycling
from hvd.engine.runtime import Runtime
from hvd.targets.model import Model

_CHAIN_TOKENS = 3
_PAPER_CACHE: Any = SimpleNamespace(
    max_depth=64, max_draft_tokens=64, factor=1, offset=0, min_probability=0.1, max_tokens=500_000
)


@dataclass(frozen=True)
class Shape:
    name: str
    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 151_936
    contexts: Sequence[int] = (1_000, 4_000, 16_000, 32_000, 100_000)  # for single passes
    prompts: Sequence[int] = (1_000, 16_000)  # for whole methods
    output: int = 48
    trace: int = 8_192  # the tokens of a prompt, and of an output, in the plan that is checked

    def config(self) -> Any:
        return Qwen3Config(
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=self.inner,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_dim,
            max_position_embeddings=2 * max(*self.contexts, self.trace),
        )


SHAPES = [  # largest first
    Shape("Qwen3-8B", 4096, 12288, 36, 32),
    Shape("Qwen3-4B", 2560, 9728, 36, 32),
    Shape("Qwen3-0.6B", 1024, 3072, 28, 16, prompts=(1_000, 4_000), trace=2_048),
]


@dataclass(frozen=True)
class Method:
    runtime: Runtime
    policy: Policy
    most_waits: int  # for the device, in a step


def random_model(shape: Shape, device: torch.device, dtype: torch.dtype) -> Any:
    with device:
        return AutoModelForCausalLM.from_config(shape.config(), dtype=dtype).eval()


def plain_runtime(model: Model) -> Runtime:
    return Runtime(model, TokenRecycling(63), _PAPER_CACHE, WarmCache.empty(model.vocabulary))


def every_method(shape: Shape, model: Model) -> dict[str, Method]:
    plain, classes = plain_runtime(model), np.zeros(shape.vocabulary, np.uint8)
    headed = replace(plain, fallback=_random_head(shape, model))
    paired = replace(plain, load_companion=partial(_random_pair, shape, model))
    plain.costs = headed.costs = paired.costs = measure_costs(model)
    payoff = _trusting(FEATURE_NAMES, 256, "match_length", slope=3)
    acceptance = _trusting(CANDIDATE_FEATURES, 64, "request_match", slope=2)
    learned = PaperRule(PayoffPredictor(payoff, classes), PAPER_THRESHOLD, drafter="fallback")
    by_score = PaperRule(lambda lookup: lookup.score)
    tree = TreeAllocator(acceptance, classes, drafter="model", cuts="always", reads_states=True)
    return {
        "greedy": Method(plain, Policy(), 1),
        "suffix": Method(plain, by_score, 1),
        "drafter": Method(plain, PaperRule(drafter="fallback"), 1),
        "frequency_hybrid": Method(plain, replace(by_score, threshold=1, drafter="fallback"), 1),
        "hvd": Method(plain, learned, 1),
        "hvd_tree": Method(plain, tree, 1),
        "drafter, head": Method(headed, PaperRule(drafter="fallback"), 2),
        "hvd, head": Method(headed, learned, 2),
        "hvd_tree, head": Method(headed, tree, 2),
        "sv": Method(paired, PaperRule(drafter="companion", cuts="always"), 2 + _CHAIN_TOKENS),
    }


def _random_head(shape: Shape, model: Model) -> Eagle3:
    vocabulary = min(32_000, shape.vocabulary)
    config: Any = SimpleNamespace(
        **model.config.to_dict(),
        **dict.fromkeys(["qk_norm", "norm_before_residual", "norm_before_fc", "fc_norm"], False),
        norm_output=False,
        target_hidden_size=shape.hidden,
        draft_vocab_size=vocabulary,
        rope_theta=10_000,
    )
    weights = {
        name: model.embedding.new_empty(size).normal_(float(len(size) == 1), 0.02)
        for name, size in weight_shapes(config).items()
    }
    ids = torch.arange(vocabulary, device=model.target.device)
    head = Eagle3Head(config, {**weights, "embed_tokens": model.embedding, "target_ids": ids})
    return Eagle3(head, [0, shape.layers // 2, shape.layers - 1], 31, depth=8, top_k=4)


def _random_pair(shape: Shape, model: Model) -> CompanionDrafter:
    small = replace(shape, hidden=shape.hidden // 4, inner=shape.inner // 4, layers=2)
    drafter, companion = (
        Model(random_model(small, model.target.device, model.dtype)) for _ in range(2)
    )
    profile: Any = SimpleNamespace(chances=lambda s, a: a / 2)
    chains = DraftModel(drafter, shape.vocabulary, _CHAIN_TOKENS, least_chance=0)
    return CompanionDrafter(chains, companion, profile)


def _trusting(names: Sequence[str], width: int, feature: str, slope: float) -> Network:
    """Of a trained one's size. Its answer grows with one feature, so that it lets drafts pass."""
    ones = np.ones(len(names))
    first = np.tile([slope * (name == feature) for name in names], (width, 1))
    layers = [(first, 0), (np.eye(width), 0), (np.full((1, width), 1 / width), -2)]
    arrays = {"lowest": 0 * ones, "highest": 9 * ones, "mean": 0 * ones, "spread": ones}
    for number, (weight, bias) in enumerate(layers):
        arrays[f"layers.{number}.weight"] = weight
        arrays[f"layers.{number}.bias"] = np.full(len(weight), bias)
    return Network(arrays, names, names)
