"""Federated evaluation: every client measures the new model, and the server reports their weighted mean."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from fltest._base.arrays import Weights, conform, digest
from fltest._base.rounds import ClientId, Round
from fltest.records.findings import Finding
from fltest.strategies._precision import FLOAT32


def check_evaluation(round: Round, clients: Sequence[ClientId], initial: Weights) -> Iterator[Finding]:
    """Who evaluated, which model, and the first aggregate that is off."""

    def finding(cause: str, message: str, *, reproduced: bool = False) -> Finding:
        return Finding(round=round.number, stage="evaluation", cause=cause, message=message, reproduced=reproduced)

    evaluations, calls = round.evaluations, Counter(one.client for one in round.evaluations)
    if odd := [client for client in clients if calls[client] != 1]:
        yield finding("wrong_evaluators", f"client {odd[0]} evaluated {calls[odd[0]]} times, not once")
        return
    new, previous = (digest(conform(model, initial)) for model in (round.result, round.model))
    if other := next((one for one in evaluations if one.model != new), None):
        which = "the model from before this round" if other.model == previous else "another model than the new one"
        yield finding("wrong_model_evaluated", f"client {other.client} evaluated {which}")
    weights = np.array([one.weight for one in evaluations])
    for name in evaluations[0].metrics if evaluations and weights.any() else ():
        values = np.array([one.metrics.get(name, math.nan) for one in evaluations])
        expected, found = weights @ values / weights.sum(), round.reported.get(name, math.nan)
        bound = (len(values) + 3) * FLOAT32.epsilon * np.abs(values).max()
        if math.isfinite(expected) and not abs(found - expected) <= bound:
            numbers = f"the server reports {name} {found:.6g}, and the clients' weighted mean is {expected:.6g}"
            if abs(found - values.mean()) <= bound:
                yield finding("metrics_unweighted", f"{numbers}; it weighted them equally", reproduced=True)
            else:
                yield finding("wrong_metrics", numbers)
            return
