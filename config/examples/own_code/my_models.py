"""A model of one's own. For flat features, `channels` is their number."""

from torch import nn


def build(channels, classes):
    return nn.Sequential(
        nn.Linear(channels, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, classes)
    )
