"""Runs a proposer over made-up steps, so that no request waits for kernels to compile."""

import torch

from hvd.native.logits import top_tokens
from hvd.serving.head_schedule import HeadSchedule
from hvd.serving.proposer import Proposer
from hvd.serving.settings import ServingSettings
from hvd.serving.step import BatchRow, HeadDrafts, Step


def compile_kernels(settings: ServingSettings, vocabulary: int) -> None:
    proposer = Proposer(settings, vocabulary, 4, HeadSchedule("when asked"))
    row = BatchRow("", [0] * 8, 1, (), 7, 64, False)
    step = Step([row], top_tokens(torch.zeros(1, vocabulary, device="cpu")))
    proposer.propose(lambda: step, lambda depth: HeadDrafts([[0]], [[0.5]], 0.0))
    proposer.finish([row.name])
