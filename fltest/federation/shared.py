"""The model that travels: the task's, without the tensors that stay on the clients, and with the strategy's own."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from fltest._base.arrays import Weights, layout_problem, only
from fltest._base.errors import FLTestError
from fltest._base.model import suggest
from fltest._base.rounds import Layout
from fltest.strategies import Strategy
from fltest.tasks.task import Task


class SharedModel:
    """`initial`, `layout` and `tied_to` are as a task's."""

    def __init__(self, task: Task, strategy: Strategy, local_patterns: Iterable[str]) -> None:
        self._whole = task.initial
        self.local = {name for pattern in local_patterns for name in _matching(pattern, list(task.initial))}
        own = only(task.initial, (name for name in task.initial if name not in self.local))
        trainable = [name for name in task.layout.trainable if name in own]
        if self.local and not trainable:
            raise FLTestError("local_tensors: it names every parameter, so nothing is left to federate")
        self.initial = own | strategy.shared(own, trainable)
        # A strategy's own tensor, such as control/fc1.weight, has its parameter's type.
        dtypes = {name: task.layout.dtypes[name if name in own else name.partition("/")[2]] for name in self.initial}
        self.layout = Layout(dtypes, trainable)
        self.tied_to = {name: task.tied_to[name] if task.tied_to.get(name) in own else name for name in self.initial}

    def whole(self, weights: Weights, kept: Weights) -> Weights:
        """The task's model, from one that travelled and a client's local tensors, which start as the initial ones."""
        if problem := layout_problem(weights, self.initial):
            raise FLTestError(f"the global model does not fit: {problem[1]}")
        return {
            name: kept.get(name, first) if name in self.local else weights[name] for name, first in self._whole.items()
        }


def _matching(pattern: str, names: list[str]) -> list[str]:
    """A pattern names tensors, or the modules that hold them."""
    if found := [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]:
        return found
    raise FLTestError(f"local_tensors: '{pattern}' matches no tensor of the model; {suggest(pattern, names)}")
