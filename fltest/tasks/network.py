"""One torch model that is loaded and read through plain arrays."""

from collections.abc import Callable

import numpy as np
import torch

from fltest._base.arrays import Weights, conform, layout_problem, to_numpy
from fltest._base.errors import FLTestError
from fltest._base.rounds import Layout
from fltest.config.spec import RunSpec
from fltest.tasks.devices import usable_device


class Network:
    """A model on the spec's device. With LoRA, its frozen parameters are no part of its state.

    A user's may hold buffers and attributes outside its state_dict, so it `is_rebuilt` for every load.
    """

    def __init__(self, spec: RunSpec, build: Callable[[], torch.nn.Module], *, is_rebuilt: bool) -> None:
        torch.set_num_threads(1)  # sums split over threads depend on their number
        self.device = usable_device(spec.device)
        self._make, self.is_rebuilt = build, is_rebuilt
        self._build()
        named = dict(self.model.named_parameters(remove_duplicate=False))
        trainable = [name for name, parameter in named.items() if parameter.requires_grad]
        self._frozen = named.keys() - trainable if spec.lora else set()
        self.initial = self.weights()
        state = self._state(keep_vars=True)
        self.layout = Layout({name: str(one.dtype).removeprefix("torch.") for name, one in state.items()}, trainable)
        firsts: dict[int, str] = {}
        self.tied_to = {name: firsts.setdefault(id(tensor), name) for name, tensor in state.items()}
        unsent = [name for name in self.model.state_dict() if name not in state and name not in self._frozen]
        self._is_whole = not (unsent or self._frozen)
        self.warnings = [f"{name} is no tensor, so it is not federated" for name in unsent[:1]]

    def _build(self) -> None:
        self.model = self._make().to(self.device)
        named = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        self.names, self.parameters = list(named), list(named.values())

    def _state(self, *, keep_vars: bool = False) -> dict[str, torch.Tensor]:
        """A module's extra state may be any object, which no framework averages."""
        state = self.model.state_dict(keep_vars=keep_vars)
        return {name: one for name, one in state.items() if isinstance(one, torch.Tensor) and name not in self._frozen}

    def weights(self) -> Weights:
        """A copy of the model's state."""
        return {name: to_numpy(tensor)[0].copy() for name, tensor in self._state().items()}

    def load(self, weights: Weights) -> None:
        """Set the model's state, and forget all else that an earlier client left in it."""
        if problem := layout_problem(weights, self.initial):
            raise FLTestError(f"the global model does not fit: {problem[1]}")
        if self.is_rebuilt:
            self._build()
        arrays = conform(weights, self.initial)
        state = {name: torch.from_numpy(np.require(array, requirements="W")) for name, array in arrays.items()}
        self.model.load_state_dict(state, strict=self._is_whole)

    def seed_dropout(self, seed: int) -> None:
        """And whatever else draws from torch's generator."""
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # torch.manual_seed also queues work for CUDA
        else:
            torch.manual_seed(seed)
