"""A model whose training step is a CUDA graph on a stream of its own. On a CPU, the same step is simply called."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch

from fltest._base.arrays import Weights
from fltest._base.errors import FLTestError
from fltest.tasks.learner import Learner, TrainingSettings

WARM_UP_STEPS = 3  # libraries choose their algorithms and workspaces in them, which a graph cannot do


class CapturedLearner:
    """A graph holds addresses, so all that a step reads stays in place: `x` and `y`, which are every client's
    examples, the `rows` of a whole turn in their order, and a cursor that the step itself moves along them.
    """

    def __init__(self, learner: Learner, x: torch.Tensor, y: torch.Tensor, settings: TrainingSettings, rows: int):
        self.learner, self._x, self._y, self._mu = learner, x, y, settings.proximal_mu
        learner.is_rebuilt = False
        learner.model.train()
        self._buffers = [(buffer, buffer.clone()) for buffer in learner.model.buffers()]
        self._velocities = [torch.zeros_like(parameter) for parameter in learner.parameters]
        self._anchors = [torch.zeros_like(parameter) for parameter in learner.parameters] if self._mu else []
        self._optimizer = learner.optimizer(settings.lr, self._velocities)
        self._rows, self._cursor = (torch.zeros(size, dtype=torch.int64, device=x.device) for size in (rows, ()))
        self._offsets = torch.arange(settings.batch_size + 1, device=x.device)
        self._stream = torch.cuda.Stream() if x.is_cuda else None
        self._pool = torch.cuda.graph_pool_handle() if x.is_cuda else None
        self._steps: dict[int, Callable[[], None]] = {}  # by the size of the batch

    def begin(self, weights: Weights, rows: np.ndarray, sizes: list[int]) -> list[Callable[[], None]]:
        """Load a turn, and return its steps. Call them on `stream`, once the device has been synchronised."""
        for size in set(sizes) - self._steps.keys():
            self._steps[size] = self._captured(size)
        with torch.no_grad():
            for buffer, first in self._buffers:  # some lie outside the state
                buffer.copy_(first)
            self.learner.load(weights)
            for anchor, parameter in zip(self._anchors, self.learner.parameters, strict=False):
                anchor.copy_(parameter)
            for tensor in (self._cursor, *self._velocities):
                tensor.zero_()
            self._rows[: len(rows)].copy_(torch.from_numpy(rows))
        return [self._steps[size] for size in sizes]

    @contextmanager
    def stream(self) -> Iterator[None]:
        """What is launched inside runs beside the other learners' work."""
        if self._stream is None:
            yield
        else:
            with torch.cuda.stream(self._stream):
                yield

    def _step(self, size: int) -> None:
        batch = self._rows.index_select(0, self._cursor + self._offsets[:size])
        self._cursor += size
        x, y = self._x.index_select(0, batch), self._y.index_select(0, batch)
        self.learner.step(x, y, self._optimizer, self._mu, self._anchors, {})

    def _captured(self, size: int) -> Callable[[], None]:
        device, step = self._x.device, partial(self._step, size)
        synchronise(device)
        before = _random_state(device)
        with self.stream(), _refusing_to_wait(device):
            for _ in range(WARM_UP_STEPS):
                self._cursor.zero_()
                step()
        synchronise(device)
        if not torch.equal(before, _random_state(device)):
            raise FLTestError("the model draws random numbers, which clients side by side would share")
        if self._stream is None:
            return step
        graph = torch.cuda.CUDAGraph()
        with self.stream(), torch.cuda.graph(graph, self._pool, self._stream):
            step()
        return graph.replay


def synchronise(device: torch.device) -> None:
    """Wait for every stream."""
    if device.type == "cuda":
        torch.cuda.synchronize()


def _random_state(device: torch.device) -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device.type == "cuda" else [])])


@contextmanager
def _refusing_to_wait(device: torch.device) -> Iterator[None]:
    """A step that reads a tensor on the host raises here, and not halfway through a capture."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
