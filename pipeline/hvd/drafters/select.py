"""Builds the fallback drafter that the settings name."""

from typing import Any

from hvd.drafters.eagle3.config import read_head_config
from hvd.drafters.eagle3.drafter import Eagle3
from hvd.drafters.eagle3.head import Head, checked_weights
from hvd.drafters.eagle3.weights import read_tensors
from hvd.drafters.interface import Drafter
from hvd.drafters.recycling import Successors, TokenRecycling
from hvd.drafters.small_model import SmallModel
from hvd.errors import HVDError
from hvd.loading import load_model, load_tokenizer, tokenizer_fingerprint
from hvd.models import Model
from hvd.settings import DraftSettings
from hvd.targets.interface import Drafts


def make_drafter(
    settings: DraftSettings, model: Model, tokenizer: Any, successors: Successors | None = None
) -> Drafter:
    # A CPU pays for every verified token; a GPU hardly does.
    on_cpu = model.target.device.type == "cpu"
    if settings.model is None:
        table = successors or Successors.empty(model.vocabulary)
        return TokenRecycling(table, settings.draft_tokens or (7 if on_cpu else 63))
    if config := read_head_config(settings.model, settings):
        taps = config.check_target(settings.model, model.config)
        tensors = read_tensors(settings.model)
        head = Head(config, checked_weights(settings.model, config, tensors, model.embedding))
        draft_tokens, depth, top_k = (7, 3, 3) if on_cpu else (31, 8, 4)
        return Eagle3(
            head,
            taps,
            settings.draft_tokens or draft_tokens,
            depth if settings.depth is None else settings.depth,
            settings.top_k or top_k,
        )
    small = _load_small_model(settings.model, model, tokenizer)
    return SmallModel(small, model.vocabulary, settings.draft_tokens or 5)


def _load_small_model(name: str, model: Model, tokenizer: Any) -> Model:
    small = Model(load_model(name, dtype=model.dtype, device=str(model.target.device)))
    if tokenizer is None:
        same_tokens = small.vocabulary == model.vocabulary
    else:
        try:
            theirs = tokenizer_fingerprint(load_tokenizer(name))
            same_tokens = theirs == tokenizer_fingerprint(tokenizer)
        except HVDError:  # saved without its tokenizer
            same_tokens = small.vocabulary == model.vocabulary
    if not same_tokens:
        raise HVDError(
            f"The draft model {name} has another tokenizer than the target; "
            "choose a smaller model of the target's family."
        )
    if small.target.drafts == Drafts.NONE:
        raise HVDError(f"{name} cannot roll back its state; choose another draft model.")
    return small
