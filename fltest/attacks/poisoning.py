"""Attacks on the examples that a client trains on."""

from typing import Annotated

import numpy as np
from pydantic import Field

from fltest._base.arrays import Examples
from fltest._base.hooks import Params, RunFacts, Turn
from fltest._base.model import Count, Natural, Share


class LabelFlip(Params):
    """label + shift, modulo the classes, or by `mapping`."""

    shift: int = 1
    mapping: dict[Natural, Natural] | None = None

    def clash(self, facts: RunFacts) -> str | None:
        if self.mapping and max(*self.mapping, *self.mapping.values()) >= facts.num_classes:
            return f"mapping must stay within the dataset's classes 0 to {facts.num_classes - 1}"
        return None

    def examples(self, examples: Examples, turn: Turn) -> Examples:
        classes = np.arange(turn.num_classes)
        if self.mapping is None:
            classes = (classes + self.shift) % turn.num_classes
        else:
            classes[list(self.mapping)] = list(self.mapping.values())
        return Examples(examples.x, classes[examples.y])


class Trigger(Params):
    """A bottom-right patch that is to make the model answer `target_label`."""

    target_label: Natural = 0
    patch_size: Annotated[Count, Field(le=32)] = 4

    def clash(self, facts: RunFacts) -> str | None:
        if not facts.has_images:
            return "it needs a dataset of images"
        if self.target_label >= facts.num_classes:
            return f"target_label must be one of the dataset's classes 0 to {facts.num_classes - 1}"
        return None

    def patched(self, images: np.ndarray) -> np.ndarray:
        """A copy of the images with the trigger on each."""
        images = images.copy()
        images[..., -self.patch_size :, -self.patch_size :] = getattr(self, "patch_value", 1.0)
        return images


class Backdoor(Trigger):
    """A share of the examples gets the patch and the target label."""

    infection_rate: Share = 0.3
    patch_value: float = 1.0

    def examples(self, examples: Examples, turn: Turn) -> Examples:
        x, y = examples.x.copy(), examples.y.copy()
        infected = turn.rng.permutation(len(y))[: round(self.infection_rate * len(y))]
        x[infected] = self.patched(x[infected])
        y[infected] = self.target_label
        return Examples(x, y)
