"""Correct models and a faulty client, for the findings that need one."""

import numpy as np
import torch
from torch import nn


def linear(channels, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * 32 * 32, classes))


def masked(channels, classes):
    model = linear(channels, classes)
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    return model


def flagged(channels, classes):
    model = linear(channels, classes)
    model.register_buffer("flags", torch.tensor([True, False]))
    return model


def tied(channels, classes):
    shared = nn.Linear(classes, classes)
    return nn.Sequential(linear(channels, classes), shared, shared)


class OneNaN:
    def update(self, trained, received, turn):
        trained["1.weight"][0, 0] = np.nan
        return trained


class AllNaN:
    def update(self, trained, received, turn):
        return {name: np.full_like(array, np.nan) for name, array in trained.items()}
