"""What a user's own task supplies."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch.nn import Module


class Task(Protocol):
    """A class that `task: my_task.py:Mine` names. It is built without arguments, in every process that needs it.

    The generators of Python, NumPy and torch are seeded before each call.
    """

    def model(self) -> "Module":
        """A new model. The tensors of its state_dict are what is federated."""

    def data(self, client: int, num_clients: int) -> Any:
        """One client's data, in any form that `train` takes."""

    def train(self, model: "Module", data: Any, settings: Mapping[str, Any]) -> int:
        """Train the model in place, and return the number of examples.

        `settings` has `lr`, `epochs`, `batch_size`, `momentum`, `weight_decay`, `device`, `client` and `round`.
        """

    def evaluate(self, model: "Module") -> Mapping[str, float]:
        """The metrics of a global model."""
