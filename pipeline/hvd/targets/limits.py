"""The lengths past which a model attends differently, and what is known to hold beyond them."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hvd.targets.interface import Drafts
from hvd.targets.loading import context_limit

LONGEST_PROBED = 128  # a probe is twice as long as the limit that it crosses

_LIMIT = re.compile(
    r"window|chunk|local_att|local_tok|block_size|mem_len|floor|extent|sink|span|distance|stride"
)
# Attention that picks keys by their scores. Passes of other shapes break ties in other ways, and a
# probe that agrees has only met no tie.
_SELECTS_KEYS = re.compile(r"keep_window|(index|sparse|moba|nsa).*(top_?k|budget)")
_NO_LENGTH = re.compile(r"(pattern|layers?|feed_forward)$|vision|audio|depth_decoder")

# benchmarks/model_families.py has shown these right past their windows, and checks this table.
_VOUCHED = {
    Drafts.TREES: """
    """,
    Drafts.CHAINS: """
    """,
}


def trusted_drafts(config: Any) -> tuple[Drafts, str]:
    """The most that a probe may grant, and the setting that allows no more."""
    numbers = dict(_numbers(config.to_dict()))
    if selecting := [key for key in numbers if _SELECTS_KEYS.search(key)]:
        return Drafts.NONE, selecting[0]
    unprobed = [key for key, limit in _limits(config).items() if limit > LONGEST_PROBED]
    if not unprobed:
        return Drafts.TREES, ""
    family = config.model_type if _is_built_in(config) else None
    vouched = (drafts for drafts, families in _VOUCHED.items() if family in families.split())
    return next(vouched, Drafts.NONE), unprobed[0]


def longest_probed_limit(config: Any) -> int:
    if not _is_built_in(config):  # its limits may go by any name
        return LONGEST_PROBED
    return max((limit for limit in _limits(config).values() if limit <= LONGEST_PROBED), default=0)


def rotation_switch(config: Any) -> int | None:
    """Past it, a position's rotation depends on the length of the pass that it is in."""
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *ropes.values()):  # each kind of layer may have its own
        if isinstance(rope, Mapping) and rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        if isinstance(rope, Mapping) and rope.get("rope_type") == "dynamic":
            return context_limit(config)
    return None


def _is_built_in(config: Any) -> bool:
    return type(config).__module__.startswith("transformers.")


def _limits(config: Any) -> dict[str, int]:
    context = context_limit(config)
    return {key: n for key, n in _numbers(config.to_dict()) if _LIMIT.search(key) and n < context}


def _numbers(value: object, key: str = "") -> Iterator[tuple[str, int]]:
    if _NO_LENGTH.search(key):
        return
    if isinstance(value, Mapping | list | tuple):
        for name, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(part, f"{key}.{name}" if key else str(name))
    elif type(value) is int and value > 0:
        yield key, value
