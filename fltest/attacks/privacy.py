"""Attacks that only watch. They need a model, so `fltest.tasks` carries them out."""

from typing import Annotated

import numpy as np

from fltest._base.hooks import Params, RunFacts
from fltest._base.model import Count, Natural, OneOf, Positive


class PrivacyAttack(Params):
    """An attack on one client's data. It only observes, and changes no weight."""

    target_client: Natural = 0

    def clash(self, facts: RunFacts) -> str | None:
        if self.target_client >= facts.num_clients:
            return f"target_client {self.target_client} is beyond num_clients (clients count from 0)"
        return None


class GradientInversion(PrivacyAttack):
    """Rebuilds a client's images from its gradient (Zhu et al. 2019)."""

    target_round: Count = 1
    num_images: Count = 1
    iters: Count = 300
    lr: Positive = 1.0
    source: Annotated[str, OneOf("source", ["gradient", "shared_update"])] = "gradient"

    def clash(self, facts: RunFacts) -> str | None:
        if not facts.has_images:
            return "it needs a dataset of images"
        if self.target_round > facts.num_rounds:
            return "target_round exceeds num_rounds"
        return super().clash(facts)


class MembershipInference(PrivacyAttack):
    """Tells a client's examples from unseen ones by their loss (Yeom et al. 2018)."""

    max_samples: Count = 512

    def score(self, member_losses: np.ndarray, other_losses: np.ndarray) -> dict[str, float]:
        """How well the loss tells members from others."""
        others = np.sort(other_losses)
        not_above = np.searchsorted(others, member_losses, "right")
        below = np.searchsorted(others, member_losses, "left")
        gap = float(other_losses.mean() - member_losses.mean())
        # The chance that a member has the lower loss, ties counting half.
        auc = float(1 - np.mean(not_above + below) / (2 * len(others)))
        return {"membership_inference_auc": auc if np.isfinite(gap) else np.nan, "membership_loss_gap": gap}
