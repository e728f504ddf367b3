"""The EAGLE3 test vectors: tiny targets and their heads."""

from pathlib import Path

from transformers import AutoModelForCausalLM

from hvd.base.settings import DraftSettings
from hvd.drafters.kinds import find_drafter

VECTORS = Path(__file__).parent / "eagle3_vectors"
PAPER_TREE = {"draft_tokens": 31, "depth": 8, "top_k": 4}
PROMPT = list(range(3, 20))


def target(case="llama"):
    return AutoModelForCausalLM.from_pretrained(VECTORS / case / "target")


def drafter_for(model, head, **settings):
    return find_drafter(DraftSettings(model=str(head), **PAPER_TREE, **settings)).load(model, None)
