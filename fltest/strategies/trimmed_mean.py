"""The coordinate-wise trimmed mean (Yin et al. 2018)."""

from fltest._base.model import Natural
from fltest.strategies._coordinatewise import Coordinatewise
from fltest.strategies._steps import Step


class TrimmedMean(Coordinatewise):
    """The mean without the `trim` lowest and highest, by coordinate."""

    middle = [Step("trimming", "d = between(d, trim, n - trim)"), Step("mean", "d = average(d)")]

    trim: Natural = 1

    def dropped(self, num_clients: int) -> int:
        return self.trim

    def too_few(self, num_clients: int) -> str | None:
        if num_clients <= 2 * self.trim:
            return f"trim {self.trim} needs num_clients of {2 * self.trim + 1} or more"
        return None
