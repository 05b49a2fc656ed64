"""A user's own data, model, training and evaluation, as a task."""

import math
import numbers
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch

from fltest._base import usercode
from fltest._base.arrays import Weights, conform
from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_seed
from fltest.config.knobs import samples
from fltest.config.spec import RunSpec
from fltest.records.cells import Metrics
from fltest.strategies._definition import Work
from fltest.tasks.evaluation import as_number, of_weights
from fltest.tasks.hooks import as_sent, hooks_for
from fltest.tasks.learner import TrainingSettings
from fltest.tasks.network import Network
from fltest.tasks.task import Assignment, Trained

_METHODS = {
    "model": (),
    "data": ("client", "num_clients"),
    "train": ("model", "data", "settings"),
    "evaluate": ("model",),
}


class OwnTask:
    """What a strategy adds to a client's gradients goes in through hooks, so the user's loop need not know of it."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec, self._name = spec, str(spec.task)
        self._seed("task")
        self._own = usercode.load_function(self._name, spec.base_dir)()
        for method, arguments in _METHODS.items():
            usercode.expecting(getattr(self._own, method, None), f"{self._name}.{method}", *arguments)
        self._network = network = Network(spec, self._new_model, is_rebuilt=True)
        self.initial, self.layout, self.warnings = network.initial, network.layout, network.warnings
        self.tied_to: Mapping[str, str] = network.tied_to
        self._data: dict[int, Any] = {}

    def _seed(self, *purpose: Any) -> None:
        number = derive_seed(self._spec.seed, *purpose)
        random.seed(number)
        np.random.seed(number % 2**32)
        torch.manual_seed(number)

    def _new_model(self) -> torch.nn.Module:
        self._seed("initial weights")
        if not isinstance(model := self._own.model(), torch.nn.Module):
            raise FLTestError(f"{self._name}.model returned {type(model).__name__}, not a torch.nn.Module")
        return model

    def _data_of(self, client: int) -> Any:
        if client not in self._data:
            if samples(self._spec):  # so that memory follows a round's clients, and not all
                self._data.clear()
            self._seed("data", client)
            self._data[client] = self._own.data(client, self._spec.num_clients)
        return self._data[client]

    def train(self, assignment: Assignment) -> Trained:
        """One client's part in one round."""
        with _keeping_generators():
            return self._train(assignment)

    def _train(self, assignment: Assignment) -> Trained:
        spec, network, client, round = self._spec, self._network, assignment.client, assignment.round
        settings, start = TrainingSettings(**assignment.told), conform(assignment.model, self.initial)
        hooks, data = hooks_for(spec, client, round), self._data_of(client)
        if changing := [hook.name for hook in hooks if hasattr(hook.actor, "examples")]:
            raise FLTestError(f"{changing[0]} changes examples, and those of {self._name} are its own")
        network.load(start)
        passes = [0] * len(network.parameters)

        def adjust(place: int, anchor: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
            passes[place] += 1
            if settings.proximal_mu:
                gradient = gradient.add(network.parameters[place].detach() - anchor, alpha=settings.proximal_mu)
            shift = assignment.correction.get(network.names[place])
            return gradient if shift is None else gradient + torch.as_tensor(shift).to(gradient)

        for place, parameter in enumerate(network.parameters):
            parameter.register_hook(partial(adjust, place, parameter.detach().clone()))
        used = {**asdict(settings), "device": network.device.type}
        more = {
            "momentum": spec.client_momentum,
            "weight_decay": spec.client_weight_decay,
            "client": client,
            "round": round,
        }
        self._seed("training", client, round)
        given = {name: value for name, value in used.items() if name != "proximal_mu"} | more
        count = self._own.train(network.model.train(), data, given)
        if not isinstance(count, numbers.Integral) or count < 0:
            raise FLTestError(f"{self._name}.train must return its number of examples, not {str(count)[:60]}")
        if not any(passes) and (settings.proximal_mu or assignment.correction):
            raise FLTestError(f"{spec.strategy.name} changes gradients, and {self._name}.train computed none")
        trained, weight, metrics = as_sent(hooks, assignment, network.weights(), start, int(count))
        return Trained(
            trained, weight, used, Work(max(passes, default=0), settings.lr, spec.client_momentum, math.nan), metrics
        )

    def evaluate_on(self, client: int, model: Weights) -> tuple[dict[str, float], int]:
        """A config that asks for this is refused."""
        raise FLTestError(f"{self._name} has no held-out examples for its clients")

    def evaluate(self, weights: Weights, round: int) -> Metrics:
        """The metrics of a round's global model."""
        with _keeping_generators(), torch.no_grad():
            self._network.load(weights)
            self._seed("evaluation")
            found = self._own.evaluate(self._network.model.eval())
        if not isinstance(found, Mapping):
            raise FLTestError(f"{self._name}.evaluate must return numbers by name, not {type(found).__name__}")
        metrics = {str(name): as_number(value, f"{name}, of {self._name}.evaluate,") for name, value in found.items()}
        return {**metrics, **of_weights(weights, self.initial)}


@contextmanager
def _keeping_generators() -> Iterator[None]:
    """The frameworks' samplers draw from them."""
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
