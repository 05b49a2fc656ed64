"""One torch model that is loaded, trained and evaluated through plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import cross_entropy

# The functional optimizers are the classes' own arithmetic, without their import of torch._dynamo.
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fltest._base.arrays import Examples, Weights, conform, layout_problem, to_numpy
from fltest._base.errors import FLTestError
from fltest.config.knobs import MODELS
from fltest.config.spec import RunSpec
from fltest.tasks.batches import ShuffledBatches
from fltest.tasks.models import build_model, input_type


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """What the framework delivers to a client beside the weights and the round."""

    lr: float
    epochs: int
    batch_size: int
    proximal_mu: float = 0.0


class Learner:
    """The spec's model on its device."""

    def __init__(self, spec: RunSpec, input_shape: tuple[int, ...]) -> None:
        torch.set_num_threads(1)  # sums split over threads depend on their number
        self._spec = spec
        self.device = _usable_device(spec.device)
        self._input_shape = input_shape
        self._build()
        named = self.model.named_parameters(remove_duplicate=False)
        self.trainable = [name for name, parameter in named if parameter.requires_grad]
        self.initial = self.weights()
        state = self._state(keep_vars=True)
        self.dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in state.items()}
        firsts: dict[int, str] = {}
        self.tied_to = {name: firsts.setdefault(id(tensor), name) for name, tensor in state.items()}
        self.unsent = [name for name in self.model.state_dict() if name not in state]

    def _build(self) -> None:
        self.model = build_model(self._spec, self._input_shape).to(self.device)
        self.parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._input_type = input_type(self.model)

    def _state(self, *, keep_vars: bool = False) -> dict[str, torch.Tensor]:
        """A module's extra state may be any object, which no framework averages."""
        state = self.model.state_dict(keep_vars=keep_vars)
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}

    def weights(self) -> Weights:
        """A copy of the model's state."""
        return {name: to_numpy(tensor)[0].copy() for name, tensor in self._state().items()}

    def load(self, weights: Weights) -> None:
        """Set the model's state, and forget all else that an earlier client left in it."""
        if problem := layout_problem(weights, self.initial):
            raise FLTestError(f"the framework's model does not fit: {problem[1]}")
        if self._spec.model_name not in MODELS:  # a user's may hold buffers and attributes outside its state_dict
            self._build()
        arrays = conform(weights, self.initial)
        state = {name: torch.from_numpy(np.require(array, requirements="W")) for name, array in arrays.items()}
        self.model.load_state_dict({**self.model.state_dict(), **state} if self.unsent else state)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        """The model's output, in float32 or finer, for inputs of any floating-point type."""
        output = self.model(x.to(self._input_type))
        return output.to(torch.promote_types(output.dtype, torch.float32))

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
        step = self._optimizer(settings.lr)
        anchors = [parameter.detach().clone() for parameter in self.parameters] if settings.proximal_mu else []
        named = [name for name, parameter in self.model.named_parameters() if parameter.requires_grad]
        corrections = {
            place: torch.as_tensor(correction[name]).to(self.parameters[place])
            for place, name in enumerate(named)
            if correction and name in correction
        }
        self.model.train()
        steps = 0
        for _ in range(settings.epochs):
            for x, y in batches:
                loss = self.loss(self.model(x), y)
                gradients = list(torch.autograd.grad(loss, self.parameters, materialize_grads=True))
                with torch.no_grad():
                    for place, anchor in enumerate(anchors):
                        pull = self.parameters[place] - anchor
                        gradients[place] = gradients[place].add(pull, alpha=settings.proximal_mu)
                    for place, shift in corrections.items():
                        gradients[place] = gradients[place] + shift
                    step(gradients)
                steps += 1
        return steps

    def batches(self, examples: Examples, size: int, rng: np.random.Generator) -> ShuffledBatches:
        """Those of one turn. This also seeds its dropout."""
        x, y = self.tensors(examples)
        self._seed_dropout(int(rng.integers(2**62)))
        return ShuffledBatches(x.to(self._input_type), y, size, rng)

    def loss(self, output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Of a batch, in float32 or finer."""
        return cross_entropy(output.to(torch.promote_types(output.dtype, torch.float32)), y)

    def _seed_dropout(self, seed: int) -> None:
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # torch.manual_seed also queues work for CUDA
        else:
            torch.manual_seed(seed)

    def _optimizer(self, lr: float) -> Callable[[list[torch.Tensor]], None]:
        spec = self._spec
        parameters: list[torch.Tensor] = list(self.parameters)
        if spec.optimizer == "SGD":
            velocities: list[torch.Tensor | None] = [None] * len(parameters)
            return lambda gradients: sgd(
                parameters,
                gradients,
                velocities,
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
    def score(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        """For each example, whether the loaded model is right, and its loss. NaN where the output is not finite."""
        self.model.eval()
        x, y = self.tensors(examples)
        logits = torch.cat([self.logits(batch) for batch in x.split(self._spec.server_batch_size)])
        right = torch.where(logits.isfinite().all(dim=1), (logits.argmax(dim=1) == y).float(), torch.nan)
        losses = cross_entropy(logits, y, reduction="none")
        return right.cpu().numpy().astype(np.float64), losses.cpu().numpy().astype(np.float64)


def _usable_device(name: str) -> torch.device:
    # torch.mps.is_available came after the oldest torch that is allowed.
    if name != "cpu" and not (torch.backends.mps if name == "mps" else torch.cuda).is_available():
        raise FLTestError(f"device: {name} is not available to PyTorch on this machine; use `device: cpu`")
    if name == "cuda":
        torch.backends.cudnn.deterministic = True
    return torch.device(name)
