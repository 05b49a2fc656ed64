"""A client's training within the strategy's client half, and how far a framework's own trainer is from it."""

from typing import Any

import numpy as np

from fltest._base.arrays import Weights, conform, map_floats, only, update_of
from fltest._base.rounds import Reply, Told, TrainingGap
from fltest._base.seeds import derive_rng
from fltest.federation.context import Context
from fltest.tasks.task import Assignment, Trainer


def train(
    cell: Context,
    client: int,
    round: int,
    received: Weights,
    told: dict[str, Any],
    kept: Weights,
    trainer: Trainer | None = None,
) -> tuple[Reply, Told, Weights]:
    """The task's training within the strategy's client half: the reply, the settings used, and what is kept."""
    shared, strategy = cell.shared, cell.strategy
    model = shared.whole(received, kept)
    start = conform(received, shared.initial)
    trained = cell.task.train(
        Assignment(
            client=client,
            round=round,
            model=model,
            told=told,
            local=shared.local,
            correction=strategy.correction(start, kept),
            needs_loss="loss" in strategy.extra_names,
            peers=cell.peers,
            trainer=trainer,
        )
    )
    own = {name: array for name, array in trained.model.items() if name in model and name not in shared.local}
    with np.errstate(all="ignore"):
        sent, kept = strategy.send(own, start, kept, trained.work)
    for name in trained.model.keys() - model.keys():  # the framework has made these itself, and keeps their sums
        kept[name], sent[name] = kept[name] - sent[name] + trained.model[name], trained.model[name]
    extras = {name: np.array(value, np.float64) for name, value in strategy.extras(trained.work).items()}
    return (
        Reply(client, sent, trained.weight, extras, trained.metrics),
        trained.told,
        kept | only(trained.model, shared.local),
    )


def is_retrained(cell: Context, client: int) -> bool:
    """One client of each round is, in turn."""
    peers = cell.peers()
    return client == peers[(cell.open_round() - 1) % len(peers)]


def training_gaps(
    cell: Context, reply: Reply, round: int, received: Weights, told: dict[str, Any], kept: Weights
) -> list[TrainingGap]:
    """Trains twice more on the same batches: from the same model, and from one that is off by a rounding."""
    layout, client = cell.shared.layout, int(reply.client)
    start, rng = conform(received, cell.shared.initial), derive_rng(cell.spec.seed, "rounding", client, round)

    def nudge(name: str, array: np.ndarray) -> np.ndarray:
        epsilon = 2.0**-7 if layout.dtypes[name] == "bfloat16" else np.finfo(array.dtype).eps
        return array * (1 + epsilon * rng.choice([-1, 1], array.shape))

    ours, nudged = (train(cell, client, round, one, told, kept)[0] for one in (start, map_floats(start, nudge)))
    model = [name for name in layout.floats if name in cell.task.initial]
    gaps = []
    for part, names in {"model": model, "state": [name for name in layout.floats if name not in model]}.items():
        if names:
            # The strategy's own tensors are sent as changes.
            before = {name: start[name] if part == "model" else np.zeros(()) for name in names}
            found, expected, other = (
                np.concatenate([update_of(one.arrays[name], before[name]).ravel() for name in names])
                for one in (reply, ours, nudged)
            )
            with np.errstate(all="ignore"):
                sizes = [found, expected, found - expected, found + expected, other - expected]
                gaps.append(TrainingGap(part, *(float(np.linalg.norm(one)) for one in sizes)))
    return gaps
