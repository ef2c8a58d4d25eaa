"""The last layer of a network: from features to logits. Both work in fp32, where logits do not tie."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Leave-one-out scores on six tasks were level from 0.5 to 1.5, and lower at 3.
KERNEL_SHARPNESS = 1.5
# How much the attributes spread the rows, against the text's own spread.
_ATTRIBUTE_SHARE = 0.5


@dataclass(frozen=True)
class FeatureLayout:
    """How many equally wide vectors lie side by side in the features, and how many attribute values follow them."""

    parts: int = 1
    attributes: int = 0


class Head(nn.Linear):
    """A linear map of centred features. Uncentred, a large common offset would turn dropout into loud noise."""

    centre: Tensor

    def __init__(self, features: int, outputs: int, dropout: float = 0.0) -> None:
        super().__init__(features, outputs)
        nn.init.normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)
        self.register_buffer("centre", torch.zeros(features))
        self.dropout = nn.Dropout(dropout)

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(self.dropout(input.float() - self.centre))

    def familiarity(self, features: Tensor) -> Tensor:
        """The cosine to the nearest class's direction, which is low for a text unlike all of them."""
        directions = functional.normalize(features.float() - self.centre, dim=-1)
        return (directions @ functional.normalize(self.weight, dim=-1).T).amax(dim=1)


def kernel(directions: Tensor, anchors: Tensor) -> Tensor:
    """1 for equal unit vectors, falling with the angle between them."""
    return (KERNEL_SHARPNESS * (directions @ anchors.T - 1)).exp()


class KernelHead(nn.Module):
    """A weighted sum of the likenesses to the training rows, whose features it keeps as `anchors`."""

    centre: Tensor
    scale: Tensor
    anchors: Tensor
    # 1 for the anchors that came from a pool, and 0 for the others.
    is_unlabelled: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("centre", "scale", "anchors", "is_unlabelled", "weight", "bias"):
            self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(_take_stored_shapes)

    @classmethod
    def around(cls, features: Tensor, layout: FeatureLayout) -> "KernelHead":
        """Without anchors yet. Each of the text's parts gets a mean length of 1, so that they count alike."""
        text, attributes = features.tensor_split([features.shape[1] - layout.attributes], dim=1)
        head, lengths = cls(), text.unflatten(1, (layout.parts, -1)).norm(dim=-1).mean(dim=0)
        scale = (1 / lengths.clamp(min=1e-12)).repeat_interleave(text.shape[1] // layout.parts)
        if layout.attributes:
            wanted = _ATTRIBUTE_SHARE * (text.var(dim=0, correction=0) * scale**2).sum()
            # A column that hardly varies is not magnified without end.
            found = attributes.var(dim=0, correction=0).sum().clamp(min=0.25)
            scale = torch.cat([scale, (wanted.clamp(min=1e-6) / found).sqrt().expand(layout.attributes)])
        head.centre, head.scale = features.mean(dim=0), scale
        return head

    @classmethod
    def of_size(cls, anchors: int, features: int, outputs: int) -> "KernelHead":
        """With arbitrary weights, for timing."""
        head = cls.around(torch.ones(1, features), FeatureLayout())
        head.anchors, head.weight, head.bias = (
            torch.ones(anchors, features),
            torch.ones(outputs, anchors),
            torch.ones(outputs),
        )
        head.is_unlabelled = torch.zeros(anchors)
        return head

    def directions(self, features: Tensor) -> Tensor:
        return functional.normalize((features.float() - self.centre) * self.scale, dim=-1)

    def familiarity(self, features: Tensor) -> Tensor:
        """The cosine to the nearest labelled row. A pool may hold anything, so it vouches for no text."""
        return (self.directions(features) @ self.anchors.T - 2 * self.is_unlabelled).amax(dim=1)

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return functional.linear(kernel(self.directions(input), self.anchors), self.weight, self.bias)


def _take_stored_shapes(head: nn.Module, weights: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """The number of anchors follows from the training data, so only the stored weights know it."""
    for name, buffer in head.named_buffers():
        if prefix + name in weights:
            buffer.resize_(weights[prefix + name].shape)
