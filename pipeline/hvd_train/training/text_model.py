"""Trains the text model on the training outputs. It needs no weights of the target."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import safetensors.numpy
import torch
from torch import Tensor
from transformers.optimization import get_linear_schedule_with_warmup

from hvd.base.errors import HVDError
from hvd.bundle.manifest import TEXT_WEIGHTS
from hvd.cache.automaton import NONE, Ints
from hvd.cache.suffix_cache import Reading, SuffixCache
from hvd.cache.text_model import BEGINNING, FIRST_WORD, RARE, words_of
from hvd_train.common.config import Config
from hvd_train.common.corpus import Trace, first_sessions, read_traces
from hvd_train.common.files import unit_hash, write_json
from hvd_train.common.progress import Advance, note, progress
from hvd_train.replay.text_models import STAND_IN
from hvd_train.simulation.cursor import lookups
from hvd_train.simulation.loops import blank_loops
from hvd_train.training.dataset import ignore
from hvd_train.training.drafters.muon import Muon
from hvd_train.training.text_network import NEXT, NO_HINT, State, TextNetwork
from hvd_train.training.trainer import make_trainer

LEAST_TOKENS = 10_000
_STREAMS, _STEPS = 32, 32
_WANTED_TOKENS, _MOST_EPOCHS = 3_000_000, 5  # less text is read several times
_MOST_VALIDATED = 100_000  # tokens
_NEGLIGIBLE_SHARE = 0.1  # if no more is held out, the stand-in itself ships
_SUM_WEIGHT = 0.05  # of the loss that keeps the words' exponentials summing to 1
_WARM_UP_SHARE, _WEIGHT_DECAY = 0.02, 0.01


class TextTraining(lightning.LightningModule):
    def __init__(self, network: TextNetwork, settings: Any, steps: int) -> None:
        super().__init__()
        self.network, self._settings, self._steps = network, settings, steps
        self.automatic_optimization = False
        self._states: dict[str, State] = {}
        self.save_hyperparameters(settings.model_dump())

    def training_step(self, batch: Tensor, index: int) -> None:
        self.zero_grad()
        self.manual_backward(self._logged("train_loss", batch))
        steppers: Any = self.optimizers(), self.lr_schedulers()
        for stepper in chain(*steppers):
            stepper.step()

    def validation_step(self, batch: Tensor, index: int) -> None:
        self._logged("validation_loss", batch)

    def _logged(self, name: str, batch: Tensor) -> Tensor:
        """A batch goes on where the last one ended, and so does the state."""
        losses, sums, (hidden, cell) = self.network(batch, self._states.get(name))
        self._states[name], loss = (hidden.detach(), cell.detach()), losses.mean()
        self.log(name, loss, on_step=self.training, on_epoch=True, batch_size=len(losses))
        total: Tensor = loss + _SUM_WEIGHT * sums.square().mean()
        return total

    def configure_optimizers(self) -> Any:
        """With Muon for the layers, one epoch gives a far lower loss than with AdamW alone."""
        rate, steps, named = (
            self._settings.learning_rate,
            self._steps,
            dict(self.named_parameters()),
        )
        matrices = [named.pop(name) for name in list(named) if "weight" in name]
        optimizers = [
            Muon(matrices, torch.float32, lr=rate, weight_decay=_WEIGHT_DECAY),
            torch.optim.AdamW(named.values(), rate, (0.9, 0.98), 1e-8, _WEIGHT_DECAY, fused=True),
        ]
        warm_up = int(_WARM_UP_SHARE * steps)
        return optimizers, [
            get_linear_schedule_with_warmup(it, warm_up, steps) for it in optimizers
        ]


class _Streams:
    """The outputs end to end, in a new order for each epoch, and read at several places at once."""

    def __init__(self, outputs: Sequence[Tensor], seed: int) -> None:
        self._outputs, self._shuffle = outputs, np.random.default_rng(seed)
        self._length = sum(map(len, outputs)) // _STREAMS
        self.advance: Advance = ignore

    def __len__(self) -> int:
        return -(-self._length // _STEPS)

    def __iter__(self) -> Iterator[Tensor]:
        if self._length:
            order = self._shuffle.permutation(len(self._outputs))
            joined = torch.cat([self._outputs[it] for it in order])[: _STREAMS * self._length]
            for batch in joined.view(_STREAMS, self._length, -1).split(_STEPS, 1):
                yield batch
                self.advance(1)


def train_text_model(config: Config, output: Path, folder: Path) -> None:
    """Some sessions are held out, so that the predictors can learn how it does on new text."""
    traces = blank_loops(read_traces(output))
    training, validation = (
        [it for it in traces if it.request.split == split] for split in ("train", "validation")
    )
    metrics: dict[str, Any] = {"format_version": 1, "held_out_sessions": []}
    tokens = sum(len(trace.output) for trace in training)
    held = first_sessions(training, min(config.replay.candidate_tokens, tokens // 2), tokens / 4)
    others = [trace for trace in training if trace.request.group not in held]
    other_tokens = sum(len(trace.output) for trace in others)
    if tokens < LEAST_TOKENS or not held:
        note(f"text_model: there is none, as it takes {LEAST_TOKENS:,} tokens of several sessions")
    else:
        validated = first_sessions(validation, _MOST_VALIDATED)
        validation = [trace for trace in validation if trace.request.group in validated]
        hints = _find_hints(config, training + validation)
        parts = {TEXT_WEIGHTS: others}
        if other_tokens < (1 - _NEGLIGIBLE_SHARE) * tokens:
            parts = {STAND_IN: others, TEXT_WEIGHTS: training}
        for name, some in parts.items():
            arrays, losses = _fit(config, output, folder / name, some, validation, hints)
            (folder / name).write_bytes(safetensors.numpy.save(arrays))
        metrics |= {"held_out_sessions": sorted(held), "words": len(arrays["tokens"]), **losses}
        note(f"text_model: trained on {sum(len(trace.output) for trace in some):,} tokens")
    write_json(folder / "metrics.json", metrics)


def _find_hints(config: Config, traces: Sequence[Trace]) -> dict[str, Ints]:
    """A hint comes from the request's own index, so the global one may be empty."""
    opened = lookups(SuffixCache(config.cache), traces, lambda _: Reading(drafts=False))
    return {trace.request.id: lookup.replay_hints(trace.output) for trace, lookup in opened}


def positions_of(output: Ints, hints: Ints, words: Ints) -> Tensor:
    """The network's columns for each token. `words` goes by token id."""
    hint, situation = hints.T
    wanted, hinted = (words[np.minimum(it, len(words) - 1)] for it in (output, hint))
    hinted[hint == NONE] = RARE
    copied = np.where(hint == NONE, NO_HINT, hint == output)
    columns = np.append(BEGINNING, wanted)[:-1], hinted, situation, wanted, copied
    return torch.from_numpy(np.column_stack(columns).astype(np.int16))


def _fit(
    config: Config,
    output: Path,
    path: Path,
    training: Sequence[Trace],
    validation: Sequence[Trace],
    hints: dict[str, Ints],
) -> tuple[dict[str, Any], dict[str, float]]:
    settings, counts = config.text_model, np.bincount(np.concatenate([t.output for t in training]))
    commonest = np.argsort(-counts, kind="stable")[: min(settings.words, max(1, sum(counts > 1)))]
    words = words_of(tokens := commonest.astype(np.int32))
    learnt, validated = (
        [positions_of(trace.output, hints[trace.request.id], words) for trace in _shuffled(some)]
        for some in (training, validation)
    )
    lightning.seed_everything(settings.seed, verbose=False)
    seen = torch.cat(learnt)[:, NEXT].long().bincount(minlength=FIRST_WORD + len(tokens))
    network, streams = TextNetwork(seen.float(), settings.width), _Streams(learnt, settings.seed)
    epochs = settings.epochs or max(1, min(_MOST_EPOCHS, round(_WANTED_TOKENS / counts.sum())))
    module = TextTraining(network, settings, epochs * len(streams))
    options = {"max_epochs": epochs, "enable_checkpointing": False}
    with (
        make_trainer(config, output, path.parent, path.stem, options, logs=path.stem) as trainer,
        progress(path.stem, epochs * len(streams)) as streams.advance,
    ):
        trainer.fit(module, streams, _Streams(validated, settings.seed))
    if not all(weight.isfinite().all() for weight in network.parameters()):
        raise HVDError("Training diverged; lower text_model.learning_rate.")
    logged = {name.removesuffix("_epoch"): it for name, it in trainer.callback_metrics.items()}
    losses = {name: float(it) for name, it in logged.items() if name.endswith("_loss")}
    return network.arrays(tokens), losses


def _shuffled(traces: Sequence[Trace]) -> list[Trace]:
    """So that the order of the log's files does not matter."""
    return sorted(traces, key=lambda trace: unit_hash("text", trace.request.id))
