"""For frameworks that federate torch modules: a cell's arrays as a module, and back."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fltest._base.arrays import Weights, to_numpy
from fltest.config.spec import RunSpec, framework_trains
from fltest.federation.client import Client
from fltest.federation.context import Context
from fltest.federation.facade import Federation
from fltest.strategies.scaffold import CONTROL
from fltest.tasks.supervised import SupervisedTask
from fltest.tasks.task import Trainer


def tensors_of(weights: Weights, cell: Context) -> dict[str, torch.Tensor]:
    """Copies, in the model's own types where it has them."""
    dtypes = cell.shared.layout.dtypes
    tensors = {name: torch.from_numpy(np.array(array)) for name, array in weights.items()}
    return {name: one.bfloat16() if dtypes.get(name) == "bfloat16" else one for name, one in tensors.items()}


def arrays_of(tensors: Mapping[str, Any]) -> Weights:
    """Copies of those that are tensors."""
    return {name: to_numpy(one)[0].copy() for name, one in tensors.items() if isinstance(one, torch.Tensor)}


def load(module: torch.nn.Module, weights: Weights, cell: Context) -> None:
    """Set those of the tensors that the module has."""
    module.load_state_dict(tensors_of(weights, cell), strict=False)


def module_of(cell: Context, *, has_controls: bool = True) -> torch.nn.Module:
    """The model that travels, as it starts. It can compute only if the framework's own trainer is to run it."""
    if framework_trains(cell.spec) and isinstance(cell.task, SupervisedTask):
        return cell.task.new_model()
    shared, root = cell.shared, torch.nn.Module()
    parameters: dict[str, torch.nn.Parameter] = {}
    for name, tensor in tensors_of(shared.initial, cell).items():
        if has_controls or not name.startswith(CONTROL):
            owner, (*path, last) = root, name.split(".")
            for part in path:
                owner = owner._modules.setdefault(part, torch.nn.Module())  # type: ignore[assignment]
            if name in shared.layout.trainable:
                owner._parameters[last] = parameters.setdefault(shared.tied_to[name], torch.nn.Parameter(tensor))
            else:
                owner._buffers[last] = tensor
    return root


def as_controls(tensors: Any, names: Collection[str], cell: Context) -> Weights:
    """A framework's control variates, one for each parameter among its `names`, as SCAFFOLD's definition has them."""
    shared = cell.shared
    own = {name: name if name in names else shared.tied_to[name] for name in shared.layout.trainable}
    return arrays_of({CONTROL + name: tensors[theirs] for name, theirs in own.items()})


def client_of(federation: Federation, index: int, trainer: Trainer) -> Client:
    """FLTest's client, which runs that trainer if the spec asks for the framework's."""
    client = federation.client(index)
    return replace(client, _trainer=trainer) if framework_trains(federation.spec) else client


def local_optimizer(spec: RunSpec) -> tuple[str, dict[str, float]]:
    """The name of the clients' class in torch.optim, and its arguments beside the learning rate."""
    momentum = {"momentum": spec.client_momentum} if spec.optimizer == "SGD" else {}
    return spec.optimizer, {**momentum, "weight_decay": spec.client_weight_decay}
