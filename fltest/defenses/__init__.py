"""Defenses: on the client, or another way to name a robust strategy."""

from fltest._base.hooks import Params
from fltest.defenses.clipping import GradientNoise, NormClip
from fltest.strategies import STRATEGIES

SERVER_DEFENSES = ("median", "trimmed_mean", "krum")

DEFENSES: dict[str, type[Params]] = {
    "norm_clip": NormClip,
    "gradient_noise": GradientNoise,
    **{name: STRATEGIES[name] for name in SERVER_DEFENSES},
}
