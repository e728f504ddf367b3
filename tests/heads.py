"""The EAGLE3 test vectors: tiny targets and their heads."""

import copy
from pathlib import Path

from transformers import AutoModelForCausalLM

from hvd.base.settings import DraftSettings
from hvd.drafters.eagle3.growth import best_tree
from hvd.drafters.kinds import find_drafter

VECTORS = Path(__file__).parent / "eagle3_vectors"
PAPER_TREE = {"draft_tokens": 31, "depth": 8, "top_k": 4}
PROMPT = list(range(3, 20))


def target(case="llama"):
    return AutoModelForCausalLM.from_pretrained(VECTORS / case / "target")


def drafted(drafter, rows, tokens):
    """The first level's logits, and the whole tree."""
    recording, levels = copy.copy(drafter), []
    recording.head = copy.copy(head := drafter.head)
    recording.head.predict = lambda outputs: levels.append(head.predict(outputs)) or levels[-1]
    candidates = recording.grow([rows], tokens[-1:], rows.catch_up(tokens))
    tree = best_tree(tokens[-1], drafter.draft_tokens, *(part[0].numpy() for part in candidates))
    return levels[0][0][0], tree


def drafter_for(model, head, **settings):
    return find_drafter(DraftSettings(model=str(head), **PAPER_TREE, **settings)).load(model, None)
