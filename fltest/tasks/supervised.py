"""Classification or regression with a torch model, with the spec's attacks and defenses around it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import torch

from fltest._base.arrays import Examples, Weights, conform, digest, update_of
from fltest._base.hooks import Spread
from fltest._base.seeds import derive_rng
from fltest.attacks import GradientInversion
from fltest.config.knobs import KNOBS
from fltest.config.spec import RunSpec
from fltest.records.cells import RECONSTRUCTION_FILE, Metrics
from fltest.strategies._definition import Work
from fltest.tasks.data import Data
from fltest.tasks.evaluation import evaluate, means_of
from fltest.tasks.hooks import apply_to_examples, as_sent, hooks_for
from fltest.tasks.inversion import invert
from fltest.tasks.learner import Learner, TrainingSettings
from fltest.tasks.side_by_side import SideBySide
from fltest.tasks.task import Assignment, Trained


class SupervisedTask:
    """Data, a model, local training and evaluation. Pictures that an attack makes go to the folder `output`."""

    def __init__(self, spec: RunSpec, data_folder: Path, output: Path) -> None:
        self._spec, self._output = spec, output
        self._data = Data(data_folder, spec)
        new_learner = partial(Learner, spec, self._data.shard(0), data_folder)
        self._learner = learner = new_learner()
        is_captured = KNOBS["cuda_graphs"].matters(spec)
        self._side_by_side = SideBySide(spec, self._data, learner, new_learner) if is_captured else None
        self.initial, self.layout, self.warnings = learner.initial, learner.layout, learner.warnings
        self.tied_to: Mapping[str, str] = learner.tied_to
        self.smallest_shard = min(map(len, self._data.indices))
        self._last_spread: tuple[object, Spread] | None = None

    def train(self, assignment: Assignment) -> Trained:
        """One client's part in one round."""
        spec, learner, client, round = self._spec, self._learner, assignment.client, assignment.round
        settings, start = TrainingSettings(**assignment.told), conform(assignment.model, self.initial)
        ready = self._side_by_side.trained(assignment, start) if self._side_by_side else None
        learner.load(start)
        hooks = hooks_for(spec, client, round)
        examples = apply_to_examples(hooks, self._data.shard(client))
        loss = float(learner.score(examples).losses.mean()) if assignment.needs_loss else math.nan
        rng = derive_rng(spec.seed, "training", client, round)
        if ready:
            steps, trained = ready
        elif assignment.trainer:
            batches = learner.batches(examples, settings.batch_size, rng)
            steps, trained = settings.epochs * len(batches), assignment.trainer(batches, learner.loss)
        else:
            steps, trained = learner.train(examples, settings, rng, assignment.correction), learner.weights()
        trained, weight, metrics = as_sent(hooks, assignment, trained, start, len(examples.y), self._honest)
        metrics |= self._invert_gradient(client, round, examples, start, trained, settings.lr * steps)
        used = {**asdict(settings), "device": learner.parameters[0].device.type}
        momentum = spec.client_momentum if spec.optimizer == "SGD" else 0.0
        return Trained(trained, weight, used, Work(steps, settings.lr, momentum, loss), metrics)

    def new_model(self) -> torch.nn.Module:
        """One with the initial weights, for a framework's own trainer."""
        return self._learner.new_model()

    def _honest(self, assignment: Assignment, attackers: Collection[int]) -> Spread:
        """Their training is done again here, since clients may run in any order and in any process."""
        honest = [client for client in assignment.peers() if client not in attackers]
        key = assignment.round, honest, digest(assignment.model)
        if self._last_spread is None or self._last_spread[0] != key:
            start = conform(assignment.model, self.initial)
            sums, squares = ({name: np.zeros(array.shape) for name, array in start.items()} for _ in range(2))
            for client in honest:
                self._learner.load(start)
                rng = derive_rng(self._spec.seed, "training", client, assignment.round)
                self._learner.train(self._data.shard(client), TrainingSettings(**assignment.told), rng)
                for name, array in self._learner.weights().items():
                    step = update_of(array, start[name])
                    sums[name] += step / len(honest)
                    squares[name] += step**2 / len(honest)
            mean = {name: start[name] + sums[name] for name in start}
            deviation = {name: np.sqrt(np.maximum(squares[name] - sums[name] ** 2, 0)) for name in start}
            self._last_spread = key, Spread(mean, deviation, len(honest))
        return self._last_spread[1]

    def evaluate_on(self, client: int, model: Weights) -> tuple[dict[str, float], int]:
        """The metrics of a model on one client's held-out examples, and their number."""
        self._learner.load(model)
        examples = self._data.held_out(client)
        return means_of(self._learner.score(examples), examples.y, self._data), len(examples.y)

    def evaluate(self, weights: Weights, round: int) -> Metrics:
        """The metrics of a round's global model."""
        return evaluate(weights, round, self._spec, self._learner, self._data)

    def _invert_gradient(
        self, client: int, round: int, examples: Examples, start: Weights, sent: Weights, summed_lr: float
    ) -> dict[str, float]:
        attacks = (entry.built_in() for entry in self._spec.attacks)
        attack = next((attack for attack in attacks if isinstance(attack, GradientInversion)), None)
        if attack is None or (attack.target_client, attack.target_round) != (client, round):
            return {}
        step = {name: (start[name] - sent[name]) / summed_lr for name in self.layout.trainable}
        rng = derive_rng(self._spec.seed, "dlg", client, round)
        return invert(attack, self._learner, examples, start, step, rng, self._output / RECONSTRUCTION_FILE)
