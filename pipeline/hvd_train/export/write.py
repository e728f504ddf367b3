"""Writes the bundle that a decoder loads."""

import io
import shutil
import warnings
from pathlib import Path

import safetensors.numpy
import torch

from hvd.bundle.manifest import (
    ACCEPTANCE_TORCHSCRIPT,
    ACCEPTANCE_WEIGHTS,
    FORMAT_VERSION,
    MANIFEST,
    OWN_HEAD,
    TORCHSCRIPT,
    WARM_CACHE,
    WEIGHTS,
    Manifest,
    TargetRecord,
    WarmCache,
    file_digest,
)
from hvd.cache.candidates import CANDIDATE_FEATURES
from hvd.cache.features import FEATURE_NAMES
from hvd.cache.successors import Successors
from hvd.targets.loading import tokenizer_fingerprint
from hvd_train.common.config import Config
from hvd_train.common.corpus import read_traces
from hvd_train.common.files import files_in, write_json
from hvd_train.common.progress import note
from hvd_train.common.target import hub_commit, portable_name, target_config, target_tokenizer
from hvd_train.export.companion_profile import profile_companion
from hvd_train.export.tuning import Tuner
from hvd_train.replay.states import token_classes
from hvd_train.replay.warm_cache import warm_outputs, warm_successors
from hvd_train.training.network import FeatureNetwork


def export_bundle(config: Config, output: Path, folder: Path) -> None:
    tokenizer, target = target_tokenizer(config.target), _target_record(config)
    network = FeatureNetwork.load(output / "train" / WEIGHTS)
    acceptance = FeatureNetwork.load(output / "train" / ACCEPTANCE_WEIGHTS)
    classes = token_classes(tokenizer)
    traces = read_traces(output)
    warm = WarmCache([], Successors.empty(target.vocab_size))
    if config.export.warm_cache:
        outputs = warm_outputs(traces, config.cache.max_tokens)
        warm = WarmCache(outputs, warm_successors(output, traces, target.vocab_size))
        (folder / WARM_CACHE).write_bytes(safetensors.numpy.save(warm.arrays()))
    shipped = runnable = config.drafter.model and portable_name(config.drafter.model)
    if config.drafter.train:
        shipped, runnable = OWN_HEAD, str(folder / OWN_HEAD)
        (folder / OWN_HEAD).mkdir()
        for name in ("config.json", "model.safetensors"):
            shutil.copyfile(output / "drafter" / name, folder / OWN_HEAD / name)

    tuner = Tuner(config, network, acceptance, classes, warm, config.drafter.for_model(runnable))
    speedups, tree_speedup = tuner.speedups(traces, output)
    best = {method: max(curve, key=curve.__getitem__) for method, curve in speedups.items()}
    trees_win = tree_speedup > speedups["hvd"][best["hvd"]]
    if config.drafter.model and config.traces.source != "model":
        trees_win, best = False, dict.fromkeys(best, config.train.threshold)
        note("export: the drafter cannot run without weights, so train.threshold stands untuned")

    arrays = {**network.arrays(), "token_classes": classes}
    (folder / WEIGHTS).write_bytes(safetensors.numpy.save(arrays))
    (folder / TORCHSCRIPT).write_bytes(_torchscript(network))
    (folder / ACCEPTANCE_WEIGHTS).write_bytes(safetensors.numpy.save(acceptance.arrays()))
    chances = torch.nn.Sequential(acceptance, torch.nn.Sigmoid())
    (folder / ACCEPTANCE_TORCHSCRIPT).write_bytes(_torchscript(chances))
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        target=target,
        tokenizer_fingerprint=tokenizer_fingerprint(tokenizer),
        template_options=config.prompts.template_options,
        feature_names=list(FEATURE_NAMES),
        candidate_feature_names=list(CANDIDATE_FEATURES),
        method="hvd_tree" if trees_win else "hvd",
        threshold=best["hvd"],
        frequency_threshold=best["frequency_hybrid"],
        cache=config.cache,
        drafter=config.drafter.for_model(shipped),
        sv=config.export.sv and profile_companion(config, config.export.sv, traces),
        contains_user_text=config.export.warm_cache,
        training={
            "traces": {
                "source": "logged" if config.is_logged else "model",
                "max_new_tokens": config.traces.max_new_tokens,
            },
            "train": {"threshold": config.train.threshold},
            "export": config.export.model_dump(include={"costs"}),
        },
        validation={
            "simulated_speedup_by_threshold": speedups,
            "simulated_hvd_tree_speedup": tree_speedup,
        },
        sha256={
            file.relative_to(folder).as_posix(): file_digest(file) for file in files_in(folder)
        },
    )
    write_json(folder / MANIFEST, manifest)
    note(
        f"export: the default method is {manifest.method}; the threshold is "
        f"{best['hvd']:g} for hvd and {best['frequency_hybrid']:g} for frequency_hybrid"
    )
    if config.export.warm_cache:
        note(
            f"export: {WARM_CACHE} holds the text of the training outputs, which may quote your "
            "prompts; set export.warm_cache=false to leave it out"
        )


def _target_record(config: Config) -> TargetRecord:
    target = config.target
    return TargetRecord(
        model=portable_name(target.model),
        revision=hub_commit(target.model, target.revision),
        dtype=target.dtype,
        vocab_size=target_config(target).vocab_size,
    )


def _torchscript(network: torch.nn.Module) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*torch\.jit.*")  # deprecated, and still wanted
        torch.jit.save(torch.jit.script(network), file)
    return file.getvalue()
