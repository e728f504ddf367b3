"""Tiny random models and a tokenizer, made on the spot."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

CHATML = (
    "{% for message in messages %}"
    "{{ '<start>' + message['role'] + '\n' + message['content'] + '<end>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start>assistant\n' }}{% endif %}"
)
VOCABULARY = 260
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
# Gemma 4's last two layers read the keys and values of its first two.
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 6,
    "layer_types": WINDOWS["layer_types"] * 2,
    "head_dim": 8,
    "global_head_dim": 8,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
}
RECURRENT = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}


def tiny_model(family="llama", seed=0, attention="sdpa", **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **{**SIZES, **changes})
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    with torch.no_grad():  # norms start at 1 and biases at 0, which would hide a dropped one
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.add_(0.1 * torch.randn_like(weight))
    return model.eval()


def native_model(family="llama", **changes):
    """Like a published checkpoint, it holds bfloat16 numbers in sizes that suit the kernels."""
    model = tiny_model(family, **{"head_dim": 32, **changes})
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model


def tiny_wrapper(family, **text):
    """A language model inside a multimodal checkpoint."""
    torch.manual_seed(0)
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"intermediate_size": 16, "image_size": 32, "patch_size": 2}
    if family == "mistral3":
        vision["model_type"], text["model_type"] = "pixtral", "mistral"
    text = SIZES | {"head_dim": 8} | text
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config).eval()


def tiny_tokenizer(template=CHATML, extra=()):
    """One token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<start>", "<end>", *extra])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    )


def save_tiny(folder, family="llama", seed=0, **changes):
    """Small weights make it fall into loops, which gives the cache something to find."""
    tokenizer = tiny_tokenizer()
    changes = {"eos_token_id": tokenizer.eos_token_id, "initializer_range": 0.05, **changes}
    tiny_model(family, seed, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def stock_greedy(model, prompt, max_new_tokens, **options):
    ids = torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, "max_new_tokens": max_new_tokens, **options}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return output[0, len(prompt) :].tolist()
