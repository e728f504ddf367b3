"""Trains a head for the target, and saves it in the published layout."""

from pathlib import Path
from typing import Any

import lightning
import safetensors.torch
import torch
from torch import Tensor

from hvd.base.errors import HVDError
from hvd.base.files import atomic_file, is_sealed, seal
from hvd.drafters.eagle3.config import FORMAT_KEY, FORMAT_VERSION, HeadConfig, default_layers
from hvd.targets.model import Model
from hvd_train.common.config import Config
from hvd_train.common.files import write_json
from hvd_train.common.progress import Advance, note, progress
from hvd_train.common.target import portable_name, stock_model
from hvd_train.training.eagle3.examples import (
    Batches,
    Example,
    Features,
    draft_vocabulary,
    read_examples,
)
from hvd_train.training.eagle3.module import HeadTraining
from hvd_train.training.trainer import make_trainer

_HELD_OUT_EVERY = 40
_EXAMPLES_FOR_SCALE = 32


class _Epochs(lightning.Callback):
    """Saves after each epoch, so that a killed run goes on from there."""

    def __init__(self, batches: Batches, checkpoint: Path, advance: Advance) -> None:
        self._batches, self._checkpoint, self._advance = batches, checkpoint, advance

    def on_train_start(self, trainer: lightning.Trainer, module: Any) -> None:
        self._advance(trainer.current_epoch * len(self._batches))

    def on_train_batch_end(self, *arguments: Any, **options: Any) -> None:
        self._advance(1)

    def on_train_epoch_end(self, trainer: lightning.Trainer, module: Any) -> None:
        with atomic_file(self._checkpoint) as partial:
            trainer.save_checkpoint(partial)
            seal(partial)
        accuracy = trainer.callback_metrics["held_out_accuracy"]
        note(
            f"drafter: epoch {trainer.current_epoch + 1}, first guess right {accuracy:.1%} held out"
        )


def head_config(target: Any, name: str, vocabulary: int, layers: list[int] | None) -> HeadConfig:
    heads = target.num_attention_heads
    return HeadConfig(
        hidden_size=target.hidden_size,
        intermediate_size=getattr(target, "intermediate_size", None) or 4 * target.hidden_size,
        num_attention_heads=heads,
        # The next token reaches the head only through its values, so they get the full width.
        num_key_value_heads=heads,
        head_dim=target.hidden_size // heads,
        vocab_size=target.vocab_size,
        draft_vocab_size=vocabulary,
        target_hidden_size=target.hidden_size,
        target_layers=layers or default_layers(target.num_hidden_layers),
        target_model=name,
    )


def train_head(config: Config, output: Path, folder: Path, checkpoint: Path) -> None:
    settings = config.drafter.train
    assert settings is not None
    examples = read_examples(output, settings.max_tokens)
    if len(examples) < 2:
        raise HVDError(
            "Too little data for a head: fewer than two training traces fit "
            "drafter.train.max_tokens; add prompts, or raise it."
        )
    held_out = examples[::_HELD_OUT_EVERY]
    training = [example for number, example in enumerate(examples) if number % _HELD_OUT_EVERY]

    stock = stock_model(config.target)
    model = Model(stock)
    ids = draft_vocabulary(training, model.vocabulary, settings.vocabulary).to(stock.device)
    name = portable_name(config.target.model)
    head = head_config(model.config, name, len(ids), config.drafter.target_layers)
    layers = head.check_target("to be trained", model.config)
    features = Features(model, layers, settings.feature_cache_gb * 2**30)
    # Gradients underflow in float16.
    is_cpu_float32 = model.dtype == torch.float32 and stock.device.type == "cpu"
    dtype = torch.float32 if is_cpu_float32 else torch.bfloat16
    frozen = {
        "embed_tokens": model.embedding.to(dtype),
        "lm_head": stock.get_output_embeddings().weight.detach()[ids],
        "target_ids": ids,
        "feature_scale": _feature_scale(features, training[:_EXAMPLES_FOR_SCALE]),
    }
    del stock

    lightning.seed_everything(settings.seed, verbose=False)
    module = HeadTraining(head, settings, features, frozen)
    batches = Batches(training, settings.batch_tokens, settings.seed)
    note(f"drafter: {batches.tokens} training tokens, a vocabulary of {len(ids)}")
    resume = checkpoint if is_sealed(checkpoint) else None
    if checkpoint.exists() and not resume:
        note(f"drafter: {checkpoint} is damaged, so training starts again")
    with progress("drafter", settings.epochs * len(batches)) as advance:
        options = {
            "max_epochs": settings.epochs,
            "callbacks": [_Epochs(batches, checkpoint, advance)],
            "enable_checkpointing": False,
            "inference_mode": False,
            "log_every_n_steps": min(20, len(batches)),
        }
        with make_trainer(config, output, folder, "drafter", options) as trainer:
            batches.epoch = lambda: trainer.current_epoch
            checks = Batches(held_out, settings.batch_tokens, 0)
            trainer.fit(module, batches, checks, ckpt_path=resume, weights_only=True)
    weights = module.published_weights()
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise HVDError("Training the head diverged; lower drafter.train.learning_rate.")
    save_head(folder, head, weights, ids.cpu())


def _feature_scale(features: Features, examples: list[Example]) -> Tensor:
    """Hidden states differ a hundredfold between layers and units. This is folded into `fc`."""
    # The first position is an attention sink, and would swamp the rest.
    rows = torch.cat([features.of(example)[1:] for example in examples]).float()
    return rows.square().mean(0).add(1e-12).rsqrt()


def save_head(folder: Path, config: HeadConfig, weights: dict[str, Tensor], ids: Tensor) -> None:
    tensors = {f"{name}.weight": weight.to(torch.bfloat16) for name, weight in weights.items()}
    tensors["d2t"] = ids - torch.arange(len(ids))
    tensors["t2d"] = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill_(0, ids, True)
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
    fields = {**config.spelled_out(), "torch_dtype": "bfloat16", FORMAT_KEY: FORMAT_VERSION}
    write_json(folder / "config.json", fields)
