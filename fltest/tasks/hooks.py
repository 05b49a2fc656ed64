"""The attacks and defenses that act on one client, in order."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fltest._base import usercode
from fltest._base.arrays import Examples, Weights, conform, copied, layout_problem, only
from fltest._base.errors import FLTestError
from fltest._base.hooks import Spread, Turn
from fltest._base.seeds import derive_rng
from fltest.attacks import CroppedBackdoor, InflatedCount
from fltest.config.choices import Choice
from fltest.config.spec import RunSpec
from fltest.tasks.task import Assignment


@dataclass(frozen=True)
class Hook:
    """An attack or a defense, built for one turn."""

    name: str
    actor: Any
    turn: Turn
    targets: Collection[int]


def hooks_for(spec: RunSpec, client: int, round: int) -> list[Hook]:
    """Built afresh for each turn: simulators do not keep a client in one process, so state could not last."""
    hooks = []
    for kind, entries in (("attack", spec.attacks), ("defense", spec.defenses)):
        for place, entry in enumerate(entries):
            targets = getattr(entry, "target_clients", None) or range(spec.num_clients)
            if client in targets:
                turn = Turn(
                    client=client,
                    round=round,
                    num_clients=spec.num_clients,
                    num_attackers=len(targets),
                    num_classes=spec.num_classes,
                    rng=derive_rng(spec.seed, kind, place, str(entry.params.get("seed", 0)), client, round),
                    _clients_per_round=spec.clients_per_round,
                    _seed=spec.seed,
                )
                hooks.append(Hook(entry.name, _actor(entry, spec.base_dir), turn, targets))
    return hooks


def _actor(entry: Choice, base_dir: str) -> Any:
    if built_in := entry.built_in():
        return built_in
    actor = usercode.load(entry.name, base_dir)(**entry.params)
    if not hasattr(actor, "examples") and not hasattr(actor, "update"):
        raise FLTestError(f"{entry.name} has neither an `examples` nor an `update` method")
    for method, arguments in {"examples": ("examples", "turn"), "update": ("trained", "received", "turn")}.items():
        if hasattr(actor, method):
            usercode.expecting(getattr(actor, method), f"{entry.name}.{method}", *arguments)
    return actor


def apply_to_examples(hooks: list[Hook], examples: Examples) -> Examples:
    """The examples after each hook has changed them."""
    for hook in hooks:
        if hasattr(hook.actor, "examples"):
            # Copies, so that a hook that works in place cannot reach the next round's shard.
            x, y = hook.actor.examples(Examples(examples.x.copy(), examples.y.copy()), hook.turn)
            examples = Examples(np.ascontiguousarray(x, examples.x.dtype), np.ascontiguousarray(y, examples.y.dtype))
    return examples


def _claimed_count(hooks: list[Hook], count: int) -> int:
    """The number of examples that the client says it has."""
    for hook in hooks:
        if isinstance(hook.actor, InflatedCount | CroppedBackdoor):
            count = hook.actor.claimed(count)
    return count


def as_sent(
    hooks: list[Hook],
    assignment: Assignment,
    trained: Weights,
    start: Weights,
    count: int,
    honest: Callable[[Assignment, Collection[int]], Spread] | None = None,
) -> tuple[Weights, int, dict[str, float]]:
    """After the hooks: the model, the weight that the client claims, and what they measured."""
    weight, metrics = _claimed_count(hooks, count), dict[str, float]()
    known: dict[str, Any] = {"_weight": weight, "_peers": assignment.peers, "_metrics": metrics}
    hooks = [
        replace(one, turn=replace(one.turn, **known, _honest=honest and partial(honest, assignment, one.targets)))
        for one in hooks
    ]
    shared = [name for name in start if name not in assignment.local]
    return trained | _apply_to_update(hooks, only(trained, shared), only(start, shared)), weight, metrics


def _apply_to_update(hooks: list[Hook], trained: Weights, received: Weights) -> Weights:
    """The trained model after each hook has changed it."""
    for hook in hooks:
        if hasattr(hook.actor, "update"):
            changed = hook.actor.update(trained, copied(received), hook.turn)
            if not isinstance(changed, dict):
                raise FLTestError(f"{hook.name}: `update` must return the weights to send")
            if problem := layout_problem({name: np.asarray(array) for name, array in changed.items()}, received):
                raise FLTestError(f"{hook.name}: in the weights that `update` returned, {problem[1]}")
            trained = conform(changed, received)
    return trained
