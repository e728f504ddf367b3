"""The EAGLE3 test vectors: tiny targets and their heads."""

import copy
import json
from pathlib import Path

import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hvd.base.settings import DraftSettings
from hvd.drafters.beam import best_tree
from hvd.drafters.eagle3.config import HeadConfig, default_layers
from hvd.drafters.eagle3.head import weight_shapes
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


def save_random_head(folder, model, **fields):
    """It drafts the first 100 tokens."""
    sizes = AutoConfig.from_pretrained(model).to_dict()
    layers = default_layers(sizes["num_hidden_layers"])
    head = HeadConfig(**sizes | fields, draft_vocab_size=100, target_layers=layers)
    tensors = {f"{name}.weight": torch.randn(shape) for name, shape in weight_shapes(head).items()}
    folder.mkdir(exist_ok=True)
    tensors["d2t"] = torch.zeros(100, dtype=torch.int64)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(head.spelled_out()))
