"""The names that commands for vLLM 0.33 hold."""

from hvd.base.errors import HVDError
from hvd.serving.vllm.settings import installed_vllm, needs_own_worker

if not needs_own_worker():
    raise HVDError(
        f"This command is for vLLM 0.33, not {installed_vllm()}; `hvd serve --print` shows today's."
    )

from hvd.serving.vllm.worker import NoHead, Worker

__all__ = ["NoHead", "Worker"]
