"""Writes a Llama-family model for llama.cpp, with its weights as they are."""

import json

import gguf
import torch


def write_gguf(stock, tokenizer, path):
    config, writer = stock.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    # Prompts come as ids, but llama.cpp wants a vocabulary all the same.
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in stock.named_parameters():
        weight, kind = parameter.detach().cpu(), None
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        if weight.ndim == 1:
            weight = weight.float()
        elif weight.dtype == torch.bfloat16:
            weight, kind = weight.view(torch.uint8), gguf.GGMLQuantizationType.BF16
        writer.add_tensor(names.get_name(name, (".weight",)), weight.numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
