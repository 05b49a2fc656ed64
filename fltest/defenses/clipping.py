"""Defenses that a client applies to its own update."""

from fltest._base.arrays import Weights, add_noise, float_names, scale_update, update_norm
from fltest._base.hooks import Params, Turn
from fltest._base.model import Natural, NonNegative, Positive


class NormClip(Params):
    """Clips the L2 norm of the update, on the client."""

    clip_norm: Positive = 1.0

    def update(self, trained: Weights, received: Weights, turn: Turn) -> Weights:
        norm = update_norm(trained, received, float_names(trained))
        return scale_update(trained, received, self.clip_norm / norm) if norm > self.clip_norm else trained


class GradientNoise(NormClip):
    """Clips as norm_clip, then adds Gaussian noise of deviation `sigma`."""

    sigma: NonNegative = 0.01
    seed: Natural = 0

    def update(self, trained: Weights, received: Weights, turn: Turn) -> Weights:
        return add_noise(super().update(trained, received, turn), self.sigma, turn.rng)
