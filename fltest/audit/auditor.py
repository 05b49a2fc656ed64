"""The audit of one cell, a round at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from fltest._base.arrays import Weights, conform, digest, float_names, layout_problem
from fltest._base.files import write_atomically
from fltest.audit.attendance import check_instructions, check_received
from fltest.audit.diagnosis import Mismatch, diagnose
from fltest.audit.evidence import Evidence, Receipt, pack
from fltest.audit.expectation import Expectation, Gap, gaps
from fltest.audit.oracles import expectations
from fltest.records.findings import Audit, Finding
from fltest.strategies import Strategy
from fltest.strategies.base import Round

# Sums of squares overflow float32 from about here, in any framework.
DIVERGED = 1e15


class Auditor:
    def __init__(
        self,
        strategy: Strategy,
        initial: Weights,
        trainable: list[str],
        settings: Mapping[str, float | str],
        keep_in: Path,
    ) -> None:
        self.audit = Audit()
        self._strategy = strategy
        self._template = self._model = initial
        self._trainable = trainable
        self._settings = settings
        self._keep_in = keep_in
        self._digests = [digest(initial)]
        self._shards: dict[str, int] = {}
        self._state: Any = None
        self._state_is_lost = False

    def check(self, number: int, receipts: list[Receipt], found: Weights) -> None:
        """Audit a round in which every client took part. Only the first finding is kept and explained."""
        kept: dict[str, Weights] = {"previous_global": self._model, "new_global": found}
        with np.errstate(all="ignore"):
            delivery = self.audit.finding or self._check_delivery(number, receipts)
            aggregation = self._check_aggregate(number, receipts, found, kept, explain=delivery is None)
        if self.audit.finding is None and (finding := delivery or aggregation):
            self.audit.finding = finding
            self._keep(kept, receipts)
        if not layout_problem(found, self._template):
            self._model = found
            self._digests.append(digest(conform(found, self._template)))

    def _check_delivery(self, number: int, receipts: list[Receipt]) -> Finding | None:
        finding = check_instructions(number, receipts, self._settings, self._shards)
        for receipt in receipts:
            finding = finding or check_received(
                number, receipt.client, Evidence.arrays(receipt, "received"), self._model, self._template, self._digests
            )
        return finding

    def _check_aggregate(
        self, number: int, receipts: list[Receipt], found: Weights, kept: dict[str, Weights], *, explain: bool
    ) -> Finding | None:
        if problem := layout_problem(found, self._template):
            message = f"in the new global model, {problem[1]}"
            return Finding(round=number, stage="aggregation", cause="wrong_layout", message=message, tensor=problem[0])
        round = Round(
            model=self._model,
            replies=[Evidence.arrays(receipt, "sent") for receipt in receipts],
            counts=[receipt.num_examples for receipt in receipts],
            floats=float_names(self._template),
            trainable=self._trainable,
        )
        if self._state_is_lost or any(map(_has_diverged, [round.model, *round.replies])):
            self._note_divergence(number)
            return None
        if broken := [name for name, array in found.items() if not np.isfinite(array).all()]:
            message = f"the clients sent finite values, and the framework made {broken[0]} non-finite"
            return Finding(round=number, stage="health", cause="non_finite", message=message, tensor=broken[0])
        expected, measured = self._closest(round, found)
        self._state = expected.state
        self.audit.error_over_bound[number] = measured[0].ratio
        failing = [gap for gap in measured if not gap.ratio <= 1]
        if not failing or not explain:
            return None
        kept["expected_global"] = expected.value
        return diagnose(
            Mismatch(
                number=number,
                strategy=self._strategy,
                round=round,
                batch_size=int(self._settings["batch_size"]),
                found=found,
                expected=expected,
                failing=failing,
            )
        )

    def _closest(self, round: Round, found: Weights) -> tuple[Expectation, list[Gap]]:
        best = None
        for expected in expectations(self._strategy, round, self._state, found):
            measured = gaps(found, expected, round)
            if best is None or measured[0].ratio < best[1][0].ratio:
                best = expected, measured
            if measured[0].ratio <= 1:
                break
        assert best is not None
        return best

    def _note_divergence(self, number: int) -> None:
        self._state_is_lost = self._strategy.has_state
        if not self.audit.warnings and self.audit.finding is None:
            self.audit.warnings.append(
                f"training diverged on its own in round {number}: a client sent huge or non-finite "
                "values, and aggregation is not checked where they enter"
            )

    def _keep(self, models: dict[str, Weights], receipts: list[Receipt]) -> None:
        for name, weights in models.items():
            write_atomically(self._keep_in / f"{name}.safetensors", save(pack(weights)))
        for place, receipt in enumerate(receipts):
            for side in ("received", "sent"):
                content = Path(f"{receipt.arrays}.{side}").read_bytes()
                write_atomically(self._keep_in / f"client_{place}_{side}.safetensors", content)


def _has_diverged(weights: Weights) -> bool:
    return any(array.size and not -DIVERGED < array.min() <= array.max() < DIVERGED for array in weights.values())
