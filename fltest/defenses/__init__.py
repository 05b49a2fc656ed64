"""Defenses: on the client, before the server's rule, or another way to name a robust strategy."""

from fltest._base.hooks import Params
from fltest.defenses.clipping import GradientNoise, NormClip
from fltest.defenses.fldetector import FLDetector
from fltest.defenses.masking import PairwiseMasks
from fltest.strategies import STRATEGIES

SERVER_DEFENSES = ("median", "trimmed_mean", "krum")

DEFENSES: dict[str, type[Params]] = {
    "norm_clip": NormClip,
    "gradient_noise": GradientNoise,
    "secure_aggregation": PairwiseMasks,
    "fldetector": FLDetector,
    **{name: STRATEGIES[name] for name in SERVER_DEFENSES},
}
