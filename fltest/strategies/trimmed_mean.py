"""The coordinate-wise trimmed mean (Yin et al. 2018)."""

from fltest._base.model import Natural
from fltest.strategies._coordinatewise import Coordinatewise


class TrimmedMean(Coordinatewise):
    """The mean without the `trim` lowest and highest, by coordinate."""

    trim: Natural = 1

    def dropped(self, num_clients: int) -> int:
        return self.trim

    def too_few(self, num_clients: int) -> str | None:
        if num_clients <= 2 * self.trim:
            return f"trim {self.trim} needs num_clients of {2 * self.trim + 1} or more"
        return None
