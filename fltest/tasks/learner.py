"""FLTest's own local training and scoring."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

# The functional optimizers are the classes' own arithmetic, without their import of torch._dynamo.
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fltest._base.arrays import Examples, Weights
from fltest._base.usercode import is_reference
from fltest.config.spec import RunSpec
from fltest.tasks.batches import ShuffledBatches
from fltest.tasks.losses import Loss, widened
from fltest.tasks.models import build_model, input_type
from fltest.tasks.network import Network

Optimizer = Callable[[list[torch.Tensor]], None]  # takes a step, given the gradients


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """What the framework delivers to a client beside the weights and the round."""

    lr: float
    epochs: int
    batch_size: int
    proximal_mu: float = 0.0


class Scores(NamedTuple):
    """For each example, the model's output and its loss."""

    outputs: np.ndarray
    losses: np.ndarray


class Learner(Network):
    """The spec's model, with its loss. `example` is some of its data, and a hub model's files lie in `folder`."""

    def __init__(self, spec: RunSpec, example: Examples, folder: Path = Path()) -> None:
        self._spec, self.new_model = spec, partial(build_model, spec, example.x.shape[1:], folder)
        super().__init__(spec, self.new_model, is_rebuilt=is_reference(spec.model_name))
        self.loss = Loss(spec)
        self.input_type = self._type_of_inputs(torch.from_numpy(example.x[:2]).to(self.device))

    def _type_of_inputs(self, x: torch.Tensor) -> torch.dtype:
        """Whole numbers stay so for a model that can take them, as token ids must."""
        floats = input_type(self.model)
        for kind in [] if x.is_floating_point() else [x.dtype, floats]:
            with suppress(RuntimeError, IndexError), torch.no_grad():
                self.model.eval()(x.to(kind))
                return kind
        return floats if x.is_floating_point() else x.dtype

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        """The model's output, in float32 or finer."""
        return widened(self.model(x.to(self.input_type)))

    def tensors(self, examples: Examples) -> tuple[torch.Tensor, torch.Tensor]:
        """Inputs and labels on the model's device."""
        return torch.from_numpy(examples.x).to(self.device), torch.from_numpy(examples.y).to(self.device)

    def train(
        self,
        examples: Examples,
        settings: TrainingSettings,
        rng: np.random.Generator,
        correction: Weights | None = None,
    ) -> int:
        """Train from the loaded weights, and return the number of steps. `correction` is added to each gradient."""
        batches = self.batches(examples, settings.batch_size, rng)
        optimizer = self.optimizer(settings.lr)
        anchors = [parameter.detach().clone() for parameter in self.parameters] if settings.proximal_mu else []
        corrections = {
            place: torch.as_tensor(correction[name]).to(self.parameters[place])
            for place, name in enumerate(self.names)
            if correction and name in correction
        }
        self.model.train()
        for _ in range(settings.epochs):
            for x, y in batches:
                self.step(x, y, optimizer, settings.proximal_mu, anchors, corrections)
        return settings.epochs * len(batches)

    def step(
        self,
        x: torch.Tensor,
        y: torch.Tensor,
        optimizer: Optimizer,
        mu: float,
        anchors: list[torch.Tensor],
        corrections: dict[int, torch.Tensor],
    ) -> None:
        """Train on one batch. The parameters are pulled towards `anchors` by `mu`."""
        gradients = list(torch.autograd.grad(self.loss(self.model(x), y), self.parameters, materialize_grads=True))
        with torch.no_grad():
            for place, anchor in enumerate(anchors):
                gradients[place] = gradients[place].add(self.parameters[place] - anchor, alpha=mu)
            for place, shift in corrections.items():
                gradients[place] = gradients[place] + shift
            optimizer(gradients)

    def batches(self, examples: Examples, size: int, rng: np.random.Generator) -> ShuffledBatches:
        """Those of one turn. This also seeds its dropout."""
        return self.batches_of(*self.tensors(examples), size, rng)

    def batches_of(self, x: torch.Tensor, y: torch.Tensor, size: int, rng: np.random.Generator) -> ShuffledBatches:
        """The same, of examples that are on the device."""
        self.seed_dropout(int(rng.integers(2**62)))
        return ShuffledBatches(x.to(self.input_type), y, size, rng)

    def optimizer(self, lr: float, velocities: Sequence[torch.Tensor] = ()) -> Optimizer:
        """A new one. SGD's momentum may be given its tensors."""
        spec = self._spec
        parameters: list[torch.Tensor] = list(self.parameters)
        if spec.optimizer == "SGD":
            momenta: list[torch.Tensor | None] = [*velocities] or [None] * len(parameters)
            return lambda gradients: sgd(
                parameters,
                gradients,
                momenta,
                foreach=False,
                lr=lr,
                momentum=spec.client_momentum,
                weight_decay=spec.client_weight_decay,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )
        first, second = ([torch.zeros_like(parameter) for parameter in parameters] for _ in range(2))
        counters = [torch.zeros(()) for _ in parameters]
        return lambda gradients: adam(
            parameters,
            gradients,
            first,
            second,
            [],
            counters,
            foreach=False,
            lr=lr,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=spec.client_weight_decay,
            amsgrad=False,
            maximize=False,
        )

    @torch.no_grad()
    def score(self, examples: Examples) -> Scores:
        """What the loaded model makes of each example."""
        self.model.eval()
        x, y = self.tensors(examples)
        outputs = torch.cat([self.logits(batch) for batch in x.split(self._spec.server_batch_size)])
        return Scores(*(one.cpu().numpy().astype(np.float64) for one in (outputs, self.loss.of_each(outputs, y))))
