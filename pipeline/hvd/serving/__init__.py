"""Drafts for vLLM. Only `vllm_worker` touches vLLM itself."""
