"""They train a small bundle, unless HVD_TEST_BUNDLE names one."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

# Before Triton or vLLM is imported, and for every process that a test starts.
DEFAULTS = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
if not torch.cuda.is_available():
    DEFAULTS |= {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
    }
    if not version("vllm").startswith("0.33."):
        DEFAULTS |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ.update(DEFAULTS | {**os.environ})
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session")
def bundle():
    if given := os.environ.get("HVD_TEST_BUNDLE"):
        return Path(given)
    output = Path(__file__).parents[2] / "artifacts" / "test_vllm"
    if not (output / "export").is_dir():
        small = ["drafter.train={epochs: 3, steps_ahead: 1}", "traces.max_new_tokens=64"]
        command = ["hvd-train", "--config", "demo.yaml", "--output", output, "--stage", "export"]
        subprocess.run([*command, *small, "train.wandb=disabled"], check=True)
    return output / "export"
