"""Correct models and a faulty client, which some planted faults need in order to show."""

import numpy as np
import torch
from torch import nn

from fltest._base.arrays import Weights
from fltest._base.hooks import Turn


def _linear(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * 32 * 32, classes))


def masked(channels: int, classes: int) -> nn.Module:
    """With a constant −inf buffer, as an attention mask is, and an unused one for a client to spoil."""
    model = _linear(channels, classes)
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    model.register_buffer("spare", torch.zeros(4))
    return model


def float64(channels: int, classes: int) -> nn.Module:
    """In double precision."""
    return _linear(channels, classes).double()


def float16(channels: int, classes: int) -> nn.Module:
    """In half precision."""
    return _linear(channels, classes).half()


class OneNaN:
    """Sends a NaN in the buffer `spare`."""

    def update(self, trained: Weights, received: Weights, turn: Turn) -> Weights:
        """The trained model with that one value spoilt."""
        trained["spare"][0] = np.nan
        return trained
