"""The predictors as TorchScript, for other programs. The same weights give the same bytes."""

import io
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from hvd_train.training.network import FeatureNetwork


class FlatNetwork(nn.Module):
    """A `FeatureNetwork` without submodules, whose scripted code differs from run to run."""

    def __init__(self, network: FeatureNetwork, gives_chances: bool) -> None:
        super().__init__()
        self.gives_chances = gives_chances
        self.scaling = nn.Buffer(
            torch.stack([network.lowest, network.highest, network.mean, network.spread])
        )
        # Each layer's bias is its last column.
        first, *inner, last = (
            torch.column_stack(list(layer.parameters())).detach() for layer in network.layers
        )
        self.first, self.last = nn.Buffer(first), nn.Buffer(last)
        self.inner = nn.Buffer(torch.stack(inner) if inner else torch.empty(0))

    def forward(self, features: Tensor) -> Tensor:
        lowest, highest, mean, spread = self.scaling.unbind()
        hidden = (torch.clamp(features.float().log1p(), lowest, highest) - mean) / spread
        hidden = linear(hidden, self.first[:, :-1], self.first[:, -1])
        for layer in self.inner.unbind():
            hidden = linear(hidden.relu(), layer[:, :-1], layer[:, -1])
        output = linear(hidden.relu(), self.last[:, :-1], self.last[:, -1]).squeeze(-1)
        return output.sigmoid() if self.gives_chances else output


class FlatTextModel(nn.Module):
    """One step of the text model, from a bundle's arrays. docs/formats.md gives its signature."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        super().__init__()
        own = {name.replace(".", "_"): torch.tensor(array) for name, array in arrays.items()}
        self.previous, self.hinted = nn.Buffer(own["previous"]), nn.Buffer(own["hinted"])
        self.situations, self.outputs = nn.Buffer(own["situations"]), nn.Buffer(own["outputs"])
        self.gates, self.projection = (
            nn.Buffer(torch.column_stack([own[f"{it}_weight"], own[f"{it}_bias"]]))
            for it in ("gates", "projection")
        )
        self.tokens = nn.Buffer(own["tokens"])

    def forward(
        self, previous: Tensor, hinted: Tensor, situation: Tensor, hidden: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        inputs = self.previous[previous] + self.hinted[hinted] + self.situations[situation]
        gates = linear(torch.cat([inputs, hidden], -1), self.gates[:, :-1], self.gates[:, -1])
        take, keep, new, give = gates.chunk(4, -1)
        cell = keep.sigmoid() * cell + take.sigmoid() * new.tanh()
        hidden = give.sigmoid() * cell.tanh()
        query = linear(hidden, self.projection[:, :-1], self.projection[:, -1])
        logits = linear(query[:, :-1], self.outputs[:, :-1], self.outputs[:, -1])
        return logits, query[:, -1], hidden, cell


def torchscript(network: FeatureNetwork, gives_chances: bool = False) -> bytes:
    return scripted(FlatNetwork(network, gives_chances))


def scripted(module: nn.Module) -> bytes:
    whole, stripped = io.BytesIO(), io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*torch\.jit.*")  # deprecated, and still wanted
        torch.jit.save(torch.jit.script(module), whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(stripped, "w") as archive:
        for name in source.namelist():
            if not name.endswith((".debug_pkl", "serialization_id")):  # they vary with our path
                archive.writestr(zipfile.ZipInfo(name), source.read(name))
    return stripped.getvalue()
