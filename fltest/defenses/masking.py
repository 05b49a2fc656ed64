"""Pairwise masks that cancel in the weighted mean (Bonawitz et al. 2017, section 4), in floating point."""

import math

import numpy as np

from fltest._base.arrays import Weights, flatten, float_names, map_floats, update_norm
from fltest._base.hooks import Params, Turn
from fltest._base.model import Natural, NonNegative
from fltest._base.seeds import derive_rng

UNMASKED_SUM, ROUNDING = "secagg_unmasked_sum", "secagg_rounding"


class PairwiseMasks(Params):
    """Two clients draw the same Gaussian mask; the lower adds it and the higher subtracts it, divided by its count."""

    mask_scale: NonNegative = 1.0
    seed: Natural = 0

    def update(self, trained: Weights, received: Weights, turn: Turn) -> Weights:
        floats, peers = float_names(trained), turn._peers()
        mask = {name: np.zeros(trained[name].shape) for name in floats}
        for peer in (peer for peer in peers if peer != turn.client):
            rng = derive_rng(turn._seed, "mask", self.seed, turn.round, *sorted([peer, turn.client]))
            for name in floats:
                mask[name] += math.copysign(self.mask_scale, peer - turn.client) * rng.normal(size=mask[name].shape)
        masked = map_floats(trained, lambda name, array: array + mask[name] / turn._weight)
        plain, sent = (values[np.isfinite(values)] for values in (flatten(trained, floats), flatten(masked, floats)))
        epsilon = max(float(np.finfo(trained[name].dtype).eps) for name in floats)
        moved = update_norm(trained, received, floats)
        turn._metrics.update(
            {
                "secagg_mask_to_update_ratio": update_norm(masked, trained, floats) / moved if moved else math.nan,
                UNMASKED_SUM: float(plain.sum()),
                # Of the sum of the mean's elements, whose roundings add like a random walk.
                ROUNDING: (len(peers) + 3) * epsilon * float(2 * np.linalg.norm(sent) + abs(sent.sum())),
            }
        )
        return masked
