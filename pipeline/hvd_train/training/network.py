"""The predictors' MLP, as a torch module."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hvd.bundle.manifest import WEIGHTS, Bundle
from hvd.cache.features import FEATURE_GROUPS, FEATURE_NAMES


class FeatureNetwork(nn.Module):
    """Maps raw features to the expected accepted length or to the log odds of acceptance.

    Features are clamped to their range in training: a request far longer than any trace then
    looks like the longest trace, and not like something unheard of.
    """

    lowest: Tensor
    highest: Tensor
    mean: Tensor
    spread: Tensor

    def __init__(self, inputs: int, hidden_layers: int, hidden_size: int) -> None:
        super().__init__()
        widths = [inputs, *[hidden_size] * hidden_layers, 1]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        for name in ("lowest", "highest", "mean", "spread"):
            self.register_buffer(name, torch.ones(inputs))

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors = safetensors.torch.load_file(path)
        tensors.pop("token_classes", None)
        layers = sum(name.endswith(".weight") for name in tensors)
        network = cls(len(tensors["mean"]), layers - 1, len(tensors["layers.0.bias"]))
        network.load_state_dict(tensors)
        return network.eval().requires_grad_(False)

    @classmethod
    def of_bundle(cls, bundle: Bundle) -> Callable[[Tensor], Tensor]:
        """Its payoff predictor, on rows of today's features. The bundle may name fewer."""
        network, names = cls.load(bundle.check(WEIGHTS)), bundle.manifest.feature_names
        columns = list(map(FEATURE_NAMES.index, names))
        absent = () if bundle.has_text_model else FEATURE_GROUPS["text_model"]
        is_present = torch.tensor([name not in absent for name in names])
        return lambda features: network(features[:, columns] * is_present)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: tensor.numpy() for name, tensor in self.state_dict().items()}

    def forward(self, features: Tensor) -> Tensor:
        hidden = torch.clamp(features.float().log1p(), self.lowest, self.highest)
        hidden = (hidden - self.mean) / self.spread
        for number, layer in enumerate(self.layers):
            hidden = layer(hidden.relu() if number > 0 else hidden)
        return hidden.squeeze(-1)

    def fit_scaling(self, blocks: Iterable[Tensor]) -> None:
        count = 0
        total, squares = torch.zeros(2, len(self.mean), dtype=torch.float64)
        self.lowest.fill_(torch.inf)
        self.highest.fill_(-torch.inf)
        for block in blocks:
            if len(block):
                logs = block.log1p()
                count += len(logs)
                total += logs.sum(0, dtype=torch.float64)
                squares += logs.square().sum(0, dtype=torch.float64)
                torch.minimum(self.lowest, logs.amin(0), out=self.lowest)
                torch.maximum(self.highest, logs.amax(0), out=self.highest)
        self.mean.copy_(total / count)
        self.spread.copy_((squares / count - (total / count) ** 2).clamp(min=1e-4).sqrt())
