"""Training all of a round's clients at once, when the first of them is called.

The others' models are handed out only if each is then given the very model and settings that the first was. So whatever
a framework delivers, a client's reply follows from it.
"""

import itertools
from collections.abc import Callable

import numpy as np
import torch

from fltest._base.arrays import Weights, digest
from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_rng
from fltest.config.spec import RunSpec, engine_name
from fltest.tasks.captured import CapturedLearner, synchronise
from fltest.tasks.data import Data
from fltest.tasks.hooks import hooks_for
from fltest.tasks.learner import Learner, TrainingSettings
from fltest.tasks.task import Assignment

MOST_AT_ONCE = 16
STEPS_IN_A_ROW = 8  # on one stream, since changing streams costs the host about as much as a replay
Result = tuple[int, Weights]  # the number of steps, and the trained model


class SideBySide:
    """`eager` is the task's own learner, and gets a warning if the clients must train with it after all."""

    def __init__(self, spec: RunSpec, data: Data, eager: Learner, new_learner: Callable[[], Learner]) -> None:
        self._spec, self._data, self._eager, self._new_learner = spec, data, eager, new_learner
        self._has_given_up = self._is_checked = False
        self._settings: TrainingSettings | None = None
        self._learners: list[CapturedLearner] = []
        self._resident: tuple[torch.Tensor, ...] = ()
        self._starts = np.cumsum([0, *map(len, data.indices)])
        self._round, self._start_digest, self._ready = 0, "", dict[int, Result]()

    def trained(self, assignment: Assignment, start: Weights) -> Result | None:
        """None if this client has to train alone."""
        if self._has_given_up or self._has_own_examples(assignment.client, assignment.round):
            return None
        settings = TrainingSettings(**assignment.told)
        if assignment.round != self._round:
            self._round, self._start_digest, self._ready = assignment.round, digest(start), {}
            try:
                self._train_round(assignment, start, settings)
            except (FLTestError, RuntimeError) as error:  # torch's, also for lack of memory
                reason = str(error).partition("\n")[0]
                self._eager.warnings.append(f"cuda_graphs: the clients train eagerly, one after another: {reason}")
                self._has_given_up, self._learners, self._resident, self._ready = True, [], (), {}
        is_as_foreseen = settings == self._settings and digest(start) == self._start_digest
        return self._ready.pop(assignment.client, None) if is_as_foreseen else None

    def _has_own_examples(self, client: int, round: int) -> bool:
        return any(hasattr(hook.actor, "examples") for hook in hooks_for(self._spec, client, round))

    def _obstacle(self, assignment: Assignment) -> str | None:
        obstacles = {
            "a simulator's clients have processes of their own": engine_name(self._spec) == "simulator",
            "Adam's capturable form rounds otherwise": self._spec.optimizer != "SGD",
            "each has a state of its own": assignment.correction or assignment.local,
            "the framework's own trainer runs": assignment.trainer,
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def _train_round(self, assignment: Assignment, start: Weights, settings: TrainingSettings) -> None:
        if obstacle := self._obstacle(assignment):
            raise FLTestError(obstacle)
        if not self._resident:
            shards = (self._eager.tensors(self._data.shard(client)) for client in range(self._spec.num_clients))
            x, y = map(torch.cat, zip(*shards, strict=True))
            self._resident = x.to(self._eager.input_type), y
        if settings != self._settings:  # a graph holds them as constants
            self._settings, self._learners = settings, []
        clients = dict.fromkeys([assignment.client, *assignment.peers()])
        waiting = [client for client in clients if not self._has_own_examples(client, self._round)]
        for first in range(0, len(waiting), MOST_AT_ONCE):
            self._train_together(waiting[first : first + MOST_AT_ONCE], start, settings)
        if not self._is_checked:
            self._check(assignment.client, start, settings)

    def _rng(self, client: int) -> np.random.Generator:
        return derive_rng(self._spec.seed, "training", client, self._round)

    def _train_together(self, clients: list[int], start: Weights, settings: TrainingSettings) -> None:
        x, y = self._resident
        while len(self._learners) < len(clients):
            most_rows = settings.epochs * int(np.diff(self._starts).max())
            self._learners.append(CapturedLearner(self._new_learner(), x, y, settings, most_rows))
        turns = []
        for client, one in zip(clients, self._learners, strict=False):
            rows = slice(self._starts[client], self._starts[client + 1])
            batches = one.learner.batches_of(x[rows], y[rows], settings.batch_size, self._rng(client))
            order = np.concatenate([batches.next_order() for _ in range(settings.epochs)])
            turns.append(one.begin(start, rows.start + order, batches.sizes * settings.epochs))
        synchronise(x.device)
        for place, (one, steps) in itertools.product(
            range(0, max(map(len, turns)), STEPS_IN_A_ROW), zip(self._learners, turns, strict=False)
        ):
            with one.stream():
                for step in steps[place : place + STEPS_IN_A_ROW]:
                    step()
        synchronise(x.device)
        for client, one, steps in zip(clients, self._learners, turns, strict=False):
            self._ready[client] = len(steps), one.learner.weights()

    def _check(self, client: int, start: Weights, settings: TrainingSettings) -> None:
        """A graph freezes what a model does in Python, such as counting its calls, and raises no error."""
        self._eager.load(start)
        self._eager.train(self._data.shard(client), settings, self._rng(client))
        if digest(self._eager.weights()) != digest(self._ready[client][1]):
            raise FLTestError("the captured step gave other weights than the eager one")
        self._is_checked = True
