"""Classifying images or flat features with a torch model, with the spec's attacks and defenses around it."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fltest._base.arrays import Examples, Weights, conform
from fltest._base.rounds import Layout, Reply
from fltest._base.seeds import derive_rng
from fltest.attacks import GradientInversion
from fltest.config.spec import RunSpec
from fltest.records.cells import RECONSTRUCTION_FILE, Metrics
from fltest.tasks.data import Data
from fltest.tasks.evaluation import evaluate
from fltest.tasks.hooks import apply_to_examples, apply_to_update, hooks_for
from fltest.tasks.inversion import invert
from fltest.tasks.learner import Learner, TrainingSettings
from fltest.tasks.task import Trained


class ClassificationTask:
    """Data, a model, local training and evaluation. Pictures that an attack makes go to the folder `output`."""

    def __init__(self, spec: RunSpec, data_folder: Path, output: Path) -> None:
        self._spec, self._output = spec, output
        self._data = Data(data_folder, spec)
        self._learner = Learner(spec, self._data.input_shape)
        self.input_shape = self._data.input_shape
        self.initial = self._learner.initial
        self.layout = Layout(self._learner.dtypes, self._learner.trainable)
        self.tied_to: Mapping[str, str] = self._learner.tied_to
        self.warnings = [f"{name} is no tensor, so it is not federated" for name in self._learner.unsent[:1]]

    def train(self, client: int, round: int, received: Weights, told: dict[str, Any], kept: Weights) -> Trained:
        """One client's part in one round."""
        spec, learner, settings = self._spec, self._learner, TrainingSettings(**told)
        learner.load(received)
        start = conform(received, self.initial)
        hooks = hooks_for(spec, client, round)
        examples = apply_to_examples(hooks, self._data.shard(client))
        steps = learner.train(examples, settings, derive_rng(spec.seed, "training", client, round))
        trained, kept = spec.strategy.definition().send(learner.weights(), start, kept)
        sent = apply_to_update(hooks, trained, start)
        metrics = self._invert_gradient(client, round, examples, start, sent, settings.lr * steps)
        used = {**asdict(settings), "device": learner.parameters[0].device.type}
        return Trained(Reply(client, sent, len(examples.y), metrics=metrics), used, kept)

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
