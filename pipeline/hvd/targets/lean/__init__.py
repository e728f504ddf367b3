"""Our own forward pass in torch, for the Llama, Qwen2 and Qwen3 families."""
