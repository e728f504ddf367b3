"""Reads an exported bundle: its manifest and its arrays. Nothing in it is ever run."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import huggingface_hub
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field, ValidationError, model_validator

from hvd.base.errors import HVDError, first_line
from hvd.base.files import file_digest
from hvd.base.keys import UNKEYED, Audience
from hvd.base.settings import (
    CacheSettings,
    CompanionSettings,
    DraftSettings,
    Settings,
    first_problem,
)
from hvd.bundle.owned_cache import OwnedCache
from hvd.bundle.warm_cache import WarmCache
from hvd.cache.text_model import TextModel

FORMAT_VERSION = 5
MANIFEST = "manifest.json"
TORCHSCRIPT = "predictor.pt"
WEIGHTS = "predictor.safetensors"
ACCEPTANCE_TORCHSCRIPT = "acceptance.pt"
ACCEPTANCE_WEIGHTS = "acceptance.safetensors"
TEXT_TORCHSCRIPT = "text_model.pt"
TEXT_WEIGHTS = "text_model.safetensors"
WARM_CACHE = "warm_cache.safetensors"
OWN_HEAD = "./drafter"  # as `drafter.model`: the head in the bundle's own folder
# The config keys that `training` may set. A bundle may come from a stranger.
_REPEATED_KEYS: dict[str, Any] = {
    "target": {"quantize"},
    "traces": {
        "source": True,
        "max_new_tokens": True,
        "temperature": True,
        "server": {"url", "model"},
    },
    "train": {"threshold"},
    "export": {"costs"},
}


class TargetRecord(Settings):
    model: str
    revision: str | None
    dtype: str
    vocab_size: int


class CompanionProfile(CompanionSettings):
    """The chance that the target accepts a drafted token, by its bins of S and of A."""

    s_edges: list[float]
    a_edges: list[float]
    table: list[list[Annotated[float, Field(ge=0, le=1)]]]
    entropy_bits: float  # of acceptance, on validation
    information_gain_bits: float

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if [len(row) - 1 for row in self.table] != [len(self.a_edges)] * (len(self.s_edges) + 1):
            raise ValueError("the table does not fit its bins")
        return self

    def chances(self, s: np.ndarray, a: np.ndarray) -> np.ndarray:
        bins = np.searchsorted(self.s_edges, s), np.searchsorted(self.a_edges, a)
        chances: np.ndarray = np.array(self.table)[bins]
        return chances


class DrafterProfile(Settings):
    """What validation has learnt of the model drafter."""

    calibration: list[float]  # a calibrator's weights, which say how far to trust it
    savings: list[float]  # the drafter budget's, which say when to ask it

    def applied_to(self, warm: WarmCache) -> WarmCache:
        calibration = np.array([self.calibration] * 2)  # for greedy requests and sampled ones
        return replace(warm, calibration=calibration, drafter_savings=np.array(self.savings))


class Manifest(Settings):
    format_version: int
    target: TargetRecord
    tokenizer_fingerprint: str
    template_options: dict[str, Any]
    feature_names: list[str]
    candidate_feature_names: list[str] | None = None  # format 1 has no acceptance predictor
    method: Literal["hvd", "hvd_tree"]
    threshold: float
    frequency_threshold: float
    cache: CacheSettings
    drafter: DraftSettings
    sv: CompanionProfile | None = None  # from format 3 on
    drafter_profile: DrafterProfile | None = None  # from format 4 on
    contains_user_text: bool
    owners: list[str] = Field([UNKEYED])  # of the training text; formats 1 to 4 do not tell
    training: dict[str, dict[str, Any]]  # the config keys that `hvd-train --evaluate` repeats
    validation: dict[str, Any]  # the data, and how the thresholds were chosen; for people to read
    sha256: dict[str, str]

    def as_config(self) -> dict[str, Any]:
        """The sections of the config that it implies."""
        target = self.target.model_dump(exclude={"vocab_size"})
        prompts = {"template_options": self.template_options}
        training = self.model_dump(include={"training": _REPEATED_KEYS})["training"]
        return {**training, "target": target | training.get("target", {}), "prompts": prompts}


class Bundle:
    def __init__(self, folder: str | Path) -> None:
        """`folder` may also be a file in it, or a hub id."""
        path = Path(folder).expanduser()
        self.folder = path.parent if path.is_file() else path
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(folder)) and not path.parent.exists():
            self.folder = _download(str(folder))
        self.manifest = self._read_manifest()

    def _read_manifest(self) -> Manifest:
        path = self.folder / MANIFEST
        if not path.is_file():
            inner = self.folder / "export"
            cure = (
                f"use {inner}" if inner.is_dir() else "give the export folder of an hvd-train run"
            )
            raise HVDError(f"{self.folder} is not a bundle: it has no {MANIFEST}; {cure}.")
        try:
            fields = json.loads(path.read_bytes())
            newer = fields["format_version"] > FORMAT_VERSION
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise self.damaged(f"{MANIFEST} cannot be read: {first_line(error)}") from error
        if newer:
            raise HVDError(
                f"The bundle {self.folder} has the newer format {fields['format_version']}, "
                f"and this HVD reads up to {FORMAT_VERSION}; upgrade hvd."
            )
        try:
            return Manifest.model_validate(fields)
        except ValidationError as error:
            raise self.damaged(f"{MANIFEST}: {first_problem(error)}") from error

    def check(self, name: str) -> Path:
        """The path of one of its files, once its content is known to be the exported one."""
        path = self.folder / name
        if not path.is_file():
            raise self.damaged(f"{name} is missing")
        if file_digest(path) != self.manifest.sha256.get(name):
            raise self.damaged(f"{name} does not match its checksum")
        return path

    @contextmanager
    def reading(self, name: str) -> Iterator[dict[str, NDArray[Any]]]:
        """A file's arrays. Whatever the block finds wrong with them is reported as damage."""
        path = self.check(name)
        try:
            yield safetensors.numpy.load_file(path)
        except (LookupError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise self.damaged(f"{name}: {first_line(error)}") from error

    @property
    def has_text_model(self) -> bool:
        return TEXT_WEIGHTS in self.manifest.sha256

    def readable_owners(self, audience: Audience | None) -> frozenset[str]:
        """Whose text may draft for `audience`. Without an audience, everyone's may."""
        owners = self.manifest.owners
        return audience.readable(owners) if audience else frozenset(owners)

    def withholds_text(self, audience: Audience | None) -> bool:
        return self.readable_owners(audience) != set(self.manifest.owners)

    def withholds_drafter(self, audience: Audience | None) -> bool:
        """The drafter that the run trained can repeat any of the training text."""
        return self.manifest.drafter.model == OWN_HEAD and self.withholds_text(audience)

    def warm_cache(self, vocabulary: int, audience: Audience | None = None) -> WarmCache:
        return self.warm_caches(vocabulary, [audience])[0]

    def warm_caches(self, vocabulary: int, audiences: Sequence[Audience | None]) -> list[WarmCache]:
        """Audiences that may read the same text get the same cache."""
        readable = [self.readable_owners(audience) for audience in audiences]
        caches = dict.fromkeys(readable, WarmCache.empty(vocabulary))
        if WARM_CACHE in self.manifest.sha256:
            with self.reading(WARM_CACHE) as arrays:
                stored = OwnedCache.from_arrays(arrays, self.manifest.owners, vocabulary)
                caches = {owners: stored.of(owners, vocabulary) for owners in caches}
        everyone = frozenset(self.manifest.owners)
        if self.has_text_model and everyone in caches:  # it can repeat any of the training text
            with self.reading(TEXT_WEIGHTS) as arrays:
                text_model = TextModel(arrays, vocabulary)
            caches[everyone] = replace(caches[everyone], text_model=text_model)
        if profile := self.manifest.drafter_profile:
            caches = {owners: profile.applied_to(warm) for owners, warm in caches.items()}
        return [caches[owners] for owners in readable]

    def drafter(self, audience: Audience | None = None) -> DraftSettings:
        settings = self.manifest.drafter
        if settings.model != OWN_HEAD:
            return settings
        if self.withholds_drafter(audience):
            return DraftSettings()
        self.check("drafter/config.json")
        folder = self.check("drafter/model.safetensors").parent
        return settings.model_copy(update={"model": str(folder.absolute())})

    def damaged(self, cause: str) -> HVDError:
        return HVDError(f"The bundle {self.folder} is damaged ({cause}); copy or export it again.")


def _download(name: str) -> Path:
    """The manifest comes first, so that a model's id given by mistake fetches no weights."""
    try:
        commit = Path(huggingface_hub.hf_hub_download(name, MANIFEST)).parent.name
        wanted = ["*.json", "*.safetensors"]
        return Path(huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=wanted))
    except Exception as error:  # the hub's and the network's faults share no base class
        raise HVDError(
            f"{name} is not a folder, nor a bundle on the hub ({first_line(error)}); check the "
            "path, or the name, the network and `hf auth login`."
        ) from error
