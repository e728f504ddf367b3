"""Builds the drafters that the settings name."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hvd.allocation.costs import PassCosts
from hvd.base.errors import HVDError
from hvd.base.settings import DraftSettings
from hvd.bundle.manifest import CompanionProfile
from hvd.drafters.companion import CompanionDrafter
from hvd.drafters.draft_model import DraftModel
from hvd.drafters.eagle3.config import read_head_config
from hvd.drafters.eagle3.drafter import Eagle3
from hvd.drafters.eagle3.head import Head, checked_weights
from hvd.drafters.eagle3.weights import read_tensors
from hvd.drafters.interface import Drafter
from hvd.drafters.recycling import TokenRecycling
from hvd.targets.loading import load_model, load_tokenizer, tokenizer_fingerprint
from hvd.targets.model import Model


def make_drafter(settings: DraftSettings, model: Model, tokenizer: Any) -> Drafter:
    # A CPU pays for every verified token; a GPU hardly does.
    on_cpu = model.target.device.type == "cpu"
    if settings.model is None:
        return TokenRecycling(settings.draft_tokens or (3 if on_cpu else 63))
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
    small = load_small_model(settings.model, model, tokenizer)
    return DraftModel(small, min(small.vocabulary, model.vocabulary), settings.draft_tokens or 5)


def make_verifier(
    profile: CompanionProfile, model: Model, tokenizer: Any, costs: PassCosts
) -> CompanionDrafter:
    small, companion = (
        load_small_model(name, model, tokenizer) for name in (profile.drafter, profile.companion)
    )
    vocabulary = min(each.vocabulary for each in (model, small, companion))
    drafter = DraftModel(small, vocabulary, profile.draft_tokens)
    return CompanionDrafter(drafter, companion, profile, costs)


def load_small_model(name: str, model: Model, tokenizer: Any) -> Model:
    small = Model(load_model(name, dtype=model.dtype, device=str(model.target.device)))
    check_same_tokens(name, (small.vocabulary, model.vocabulary), tokenizer)
    if not small.rewinds:
        raise HVDError(f"{name} cannot roll back its state; choose another draft model.")
    return small


def check_same_tokens(name: str, vocabularies: Sequence[int], tokenizer: Any) -> None:
    """Where a tokenizer is missing, only the two models' sizes tell."""
    same_tokens = vocabularies[0] == vocabularies[1]
    if tokenizer is not None:
        with suppress(HVDError):
            theirs = tokenizer_fingerprint(load_tokenizer(name))
            same_tokens = theirs == tokenizer_fingerprint(tokenizer)
    if not same_tokens:
        raise HVDError(
            f"The draft model {name} has another tokenizer than the target; "
            "choose a smaller model of the target's family."
        )
