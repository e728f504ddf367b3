"""Loads a finished run of hvd-train for a benchmark."""

from functools import cached_property

from hvd import Predictor
from hvd.base.machine import describe_machine
from hvd.engine.loop import Engine
from hvd.targets.loading import load_model, load_tokenizer
from hvd.targets.model import Model
from hvd_train.common.corpus import read_traces, sample_traces


class FinishedRun:
    def __init__(self, folder, model=None, dtype=None):
        """`model` and `dtype` replace the bundle's."""
        self.folder = folder
        self.predictor = Predictor.load(folder / "export")
        target = self.predictor.bundle.manifest.target
        self.name, self.revision = (model, None) if model else (target.model, target.revision)
        self.dtype = dtype or target.dtype
        self.traces = read_traces(folder)

    @cached_property
    def tokenizer(self):
        return load_tokenizer(self.name, self.revision)

    @cached_property
    def stock(self):
        return load_model(self.name, self.dtype, revision=self.revision)

    @cached_property
    def engine(self):
        return Engine(Model(self.stock), self.tokenizer, self.predictor)

    def samples(self, split, per_workload, workloads=None):
        """Traces with their prompts. The workloads take turns."""
        found = sample_traces(self.traces, split, per_workload)
        return [pair for pair in found if not workloads or pair[0].request.workload in workloads]

    def __str__(self):
        return f"{self.name}, {self.dtype}, {describe_machine(self.stock.device)}"
