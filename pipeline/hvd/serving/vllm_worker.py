"""The names that printed `vllm serve` commands hold."""

from hvd.serving.vllm.worker import NoHead, Worker

__all__ = ["NoHead", "Worker"]
