"""A cheaper dropout for the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_LEVELS = 2**16


def cheap_dropout(values: Tensor, rate: float) -> Tensor:
    """Torch's CPU dropout draws a double per value. Sixteen bits are plenty, and many times faster."""
    if values.device.type != "cpu":
        return functional.dropout(values, rate)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    # Seeded from torch's generator, which so remains the only random state.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    bits = generator.random_raw(-(-values.numel() // 4)).view(np.uint16)[: values.numel()]
    keep = torch.from_numpy((bits >= dropped).view(np.uint8)).view(values.shape)
    return _Mask.apply(values, keep, _LEVELS / (_LEVELS - dropped))


def _masked(values: Tensor, keep: Tensor, scale: float) -> Tensor:
    mask = keep.to(values.dtype)
    # One pass, with the scale in fp32: bf16 would round 1 / 0.9 to 1.109.
    return torch.addcmul(values.new_zeros(()), values, mask, value=scale, out=mask)


class _Mask(torch.autograd.Function):
    """Multiplies by a mask that is kept as bytes until the backward pass."""

    @staticmethod
    def forward(context: Any, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        context.save_for_backward(keep)
        context.scale = scale
        return _masked(values, keep, scale)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (keep,), (gradient,) = context.saved_tensors, gradients
        return _masked(gradient, keep, context.scale), None, None


class CheapDropout(nn.Dropout):
    """A stand-in for torch's module that uses `cheap_dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return cheap_dropout(input, self.p) if self.training and self.p else input


def use_cheap_dropout(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, CheapDropout(child.p))
