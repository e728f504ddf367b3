"""Runs a proposer over made-up steps, so that no request waits for kernels to compile."""

import numpy as np
import torch

from hvd.native.logits import top_tokens
from hvd.serving.head_schedule import HeadSchedule
from hvd.serving.proposer import Proposer
from hvd.serving.settings import ServingSettings
from hvd.serving.step import BatchRow, Step


def compile_kernels(settings: ServingSettings, vocabulary: int) -> None:
    proposer = Proposer(settings, vocabulary, 4, HeadSchedule(in_lockstep=False))
    row = BatchRow("", np.zeros(8, np.int32), 1, (), 7, 64, False)
    step = Step([row], lambda: top_tokens(torch.zeros(1, vocabulary)))
    proposer.propose(lambda: step, lambda depth: ([[0]], [[0.5]]))
    proposer.finish([row.name])
