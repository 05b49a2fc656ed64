"""A definition of your own: server momentum with Nesterov's look-ahead."""

import numpy as np


class Nesterov:
    def __init__(self, beta=0.9):
        self.beta, self.velocity = beta, {}

    def aggregate(self, model, replies, weights):
        result = {}
        for name, before in model.items():
            delta = np.average([reply[name] for reply in replies], axis=0, weights=weights) - before
            self.velocity[name] = self.beta * self.velocity.get(name, 0) + delta
            result[name] = before + delta + self.beta * self.velocity[name]
        return result
