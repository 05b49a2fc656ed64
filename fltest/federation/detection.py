"""A cell's detector: which replies it turns away, and how well it tells attackers from the rest."""

from collections.abc import Sequence

import numpy as np

from fltest._base.arrays import Weights, flatten
from fltest._base.rounds import Reply
from fltest._base.seeds import derive_rng
from fltest.attacks.privacy import PrivacyAttack
from fltest.config.spec import RunSpec, detector_of
from fltest.defenses.fldetector import Detection


class Detector:
    """Without the defense, it finds nobody."""

    def __init__(self, spec: RunSpec, trainable: Sequence[str]) -> None:
        self._spec, self._trainable, params = spec, trainable, detector_of(spec)
        self._detection = Detection(params, derive_rng(spec.seed, "detection")) if params else None
        self._last_round = 0

    @property
    def found(self) -> set[int]:
        """The clients that are excluded."""
        return self._detection.found if self._detection else set()

    def is_due(self, round: int) -> bool:
        """Whether it has yet to look at this round."""
        return bool(self._detection) and not self.found and round > self._last_round

    def look_at(self, round: int, model: Weights, replies: Sequence[Reply]) -> None:
        """Take in a round's replies to that model."""
        assert self._detection is not None
        self._last_round, start = round, flatten(model, self._trainable)
        with np.errstate(all="ignore"):
            usable = [reply for reply in replies if reply.status == "ok"]
            self._detection.look_at(
                round, start, {int(one.client): start - flatten(one.arrays, self._trainable) for one in usable}
            )

    def metrics(self) -> dict[str, float]:
        """The share of attackers that are not excluded, and of the other clients that are. 0 where there are none."""
        everyone = set(range(self._spec.num_clients))
        attacks = [attack for attack in self._spec.attacks if not isinstance(attack.built_in(), PrivacyAttack)]
        attackers = {client for attack in attacks for client in attack.target_clients or everyone}
        return {
            "detection_fnr": len(attackers - self.found) / max(1, len(attackers)),
            "detection_fpr": len(self.found - attackers) / max(1, len(everyone - attackers)),
        }
