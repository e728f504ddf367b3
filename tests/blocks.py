"""Block drafters with random weights, in the published layouts."""

import json

import safetensors.torch
import torch

from hvd.base.settings import DraftSettings
from hvd.drafters.block.config import read_block_config
from hvd.drafters.block.model import weight_shapes
from tiny import VOCABULARY

LAYER = {
    "model_type": "qwen3",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
    "layer_types": ["full_attention"] * 2,
}
MASK = 259
DFLASH = LAYER | {
    "architectures": ["DFlashDraftModel"],
    "block_size": 6,
    "num_target_layers": 2,
    "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 1]},
}
DSPARK = LAYER | {
    "architectures": ["Qwen3DSparkModel"],
    "block_size": 5,
    "mask_token_id": MASK,
    "target_layer_ids": [0],
    "markov_rank": 8,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}


def save_block(folder, fields, **extra):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    torch.manual_seed(1)
    config = read_block_config(str(folder), DraftSettings())
    tensors = {
        f"{name}.weight": 0.3 * torch.randn(shape) + (len(shape) == 1)
        for name, shape in weight_shapes(config).items()
    }
    if config.enable_confidence_head:
        tensors["confidence_head.proj.bias"] = torch.ones(1)
    safetensors.torch.save_file(tensors | extra, folder / "model.safetensors")
    return folder
