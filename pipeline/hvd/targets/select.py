"""Chooses the fastest way to run a model that is known to give the logits of `generate`."""

import warnings
from contextlib import suppress
from typing import Any

import torch

from hvd.base.errors import HVDError, first_line, is_out_of_memory
from hvd.targets.interface import Drafts, Target
from hvd.targets.lean.fixed import FixedTarget
from hvd.targets.lean.graphs import graphs_on
from hvd.targets.lean.model import LeanModel, is_supported
from hvd.targets.lean.session import LeanTarget
from hvd.targets.limits import longest_probed_limit, trusted_drafts
from hvd.targets.masked import MaskedTarget, takes_masks
from hvd.targets.native import NativeTarget, runs_natively
from hvd.targets.probes import Probe, probes_across
from hvd.targets.stepwise import StepwiseTarget
from hvd.targets.stock import OwnPass, StockTarget

# How a model says that it takes no such mask, or that its cache cannot roll back.
_REFUSALS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@torch.inference_mode()
def make_target(model: Any, only_drafts: bool = False) -> Target:
    """A model that `only_drafts` may be wrong past its windows, since its tokens are verified."""
    name = type(model).__name__
    if is_supported(model):
        lean = _lean_target(LeanModel(model))
        if Probe.in_one_pass(model).passes(lean):
            return lean
        warnings.warn(
            f"The fast path disagrees with this {name}; using the model's own forward pass.",
            stacklevel=2,
        )
    if model.config.is_encoder_decoder:
        raise _refusal(model, "it has an encoder")
    config = model.config.get_text_config()
    most, setting = (Drafts.TREES, "") if only_drafts else trusted_drafts(config)
    try:
        probes = probes_across(
            model, longest_probed_limit(config) if most and not only_drafts else 0
        )
    except _REFUSALS as error:
        if is_out_of_memory(error):
            raise
        raise _refusal(model, f"its generate fails on text ({first_line(error)})") from error
    for kind in (MaskedTarget, StockTarget, StepwiseTarget):
        with suppress(*_REFUSALS):
            if kind.drafts > most or (kind is MaskedTarget and not takes_masks(OwnPass(model))):
                continue
            target: Target = kind(model)
            if all(probe.passes(target) for probe in probes):
                break
    else:
        if not all(probe.logits.max().isfinite() for probe in probes):
            raise HVDError(f"The logits of this {name} are NaN or infinite; check its weights.")
        raise _refusal(model, "its generate works in a way of its own")
    if not target.drafts:
        cause = "cannot verify a draft and roll it back"
        if not most:
            cause = f"may verify a draft wrongly past its {setting}"
        warnings.warn(f"{name} {cause}, so nothing is drafted.", stacklevel=2)
    return target


def _refusal(model: Any, cause: str) -> HVDError:
    return HVDError(
        f"HVD cannot run {type(model).__name__} ({model.config.model_type}), as {cause}; "
        "use a causal language model of text."
    )


def _lean_target(model: LeanModel) -> Target:
    if (graphs := graphs_on(model.device)) is not None:
        return FixedTarget(model, graphs)
    return NativeTarget(model) if runs_natively(model) else LeanTarget(model)
