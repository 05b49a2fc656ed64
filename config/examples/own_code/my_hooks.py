"""An attack and a defense of one's own. Each is built with its `params`."""

import numpy as np


class RandomLabels:
    def __init__(self, share):
        self.share = share

    def examples(self, examples, turn):
        x, y = examples
        random = turn.rng.integers(turn.num_classes, size=len(y))
        return x, np.where(turn.rng.random(len(y)) < self.share, random, y)


class HalfStep:
    def update(self, trained, received, turn):
        return {name: (trained[name] + received[name]) / 2 for name in trained}
