"""Ways to turn a padded set of vectors into one. Each takes [n, length, size] and a mask [n, length]."""

import torch
from torch import Tensor, nn


class FirstPooling(nn.Module):
    """The first token, which the encoder reserves for the whole text."""

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        # A copy, since a view would keep every token's state alive.
        return states[:, 0].clone()


class DensePooling(nn.Module):
    """BERT's pooler, applied to each concatenated layer's first token."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.dense = nn.Linear(hidden_size, hidden_size)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        layers = states[:, 0].split(self.dense.in_features, dim=-1)
        return torch.cat([torch.tanh(self.dense(layer)) for layer in layers], dim=-1)


def _weighted_sum(states: Tensor, weights: Tensor) -> Tensor:
    # Not a batched product: on CUDA, torch compiles a kernel for its gradient, and that needs a C compiler.
    return (weights.unsqueeze(-1) * states).sum(dim=1)


class MeanPooling(nn.Module):
    """The mean over the real tokens."""

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        weights = mask.to(states.dtype)
        return _weighted_sum(states, weights / weights.sum(dim=1, keepdim=True).clamp(min=1))


class MaxPooling(nn.Module):
    """Each dimension's largest value among the real tokens."""

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return states.masked_fill(~mask.unsqueeze(-1), torch.finfo(states.dtype).min).max(dim=1).values


class AttentionPooling(nn.Module):
    """A learnt query that starts at zero, so training begins from mean pooling."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(size, 1))

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        scores = (states * self.query[:, 0]).sum(dim=-1).masked_fill(~mask, torch.finfo(states.dtype).min)
        return _weighted_sum(states, scores.softmax(dim=1))


def make_pooling(name: str, hidden_size: int, layers: int) -> nn.Module:
    match name:
        case "cls":
            return FirstPooling()
        case "pooler":
            return DensePooling(hidden_size)
        case "mean":
            return MeanPooling()
        case "max":
            return MaxPooling()
        case "attention":
            return AttentionPooling(hidden_size * layers)
    raise ValueError(f"unknown pooling {name}")
