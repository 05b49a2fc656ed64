"""The spec's loss: one of torch's, or the user's."""

import inspect
from typing import Any

import torch

from fltest._base import usercode
from fltest._base.errors import FLTestError
from fltest.config.knobs import CLASS_LOSSES, LOSSES
from fltest.config.spec import RunSpec


def widened(output: Any) -> torch.Tensor:
    """A model's output in float32 or finer."""
    if not isinstance(output, torch.Tensor):
        raise FLTestError(f"the model returned {type(output).__name__}, and not one tensor with a row for each example")
    return output.to(torch.promote_types(output.dtype, torch.float32))


class Loss:
    """Called with a batch's outputs and targets. Those of torch's that compare like with like get classes one-hot."""

    def __init__(self, spec: RunSpec) -> None:
        name, self._is_regression = spec.loss_fn, spec.task == "regression"
        self._is_one_hot = name in LOSSES and name not in CLASS_LOSSES and not self._is_regression
        self._each = getattr(torch.nn, name)(reduction="none") if name in LOSSES else None
        mean = getattr(torch.nn, name) if name in LOSSES else usercode.load(name, spec.base_dir)
        self._mean: Any = mean() if inspect.isclass(mean) else mean
        usercode.expecting(getattr(self._mean, "forward", self._mean), name, "output", "target")

    def _operands(self, output: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = widened(output)
        if self._is_regression:
            if output.numel() != y.numel():
                raise FLTestError(f"the model's output has shape {tuple(output.shape)} for targets of {tuple(y.shape)}")
            return output.reshape(y.shape), y.to(output.dtype)  # or torch would broadcast them
        return output, torch.nn.functional.one_hot(y, output.shape[1]).to(output.dtype) if self._is_one_hot else y

    def __call__(self, output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self._mean(*self._operands(output, y))

    def of_each(self, output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """One number for each example."""
        if self._each is None:
            return torch.stack([self(*pair).reshape(()) for pair in zip(output.split(1), y.split(1), strict=True)])
        return self._each(*self._operands(output, y)).reshape(len(y), -1).mean(dim=1)
