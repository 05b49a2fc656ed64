"""The coordinate-wise median (Yin et al. 2018)."""

from fltest.strategies._coordinatewise import Coordinatewise
from fltest.strategies._steps import Step


class Median(Coordinatewise):
    """The median, by coordinate."""

    middle = [Step("median", "d = average(between(d, (n - 1) // 2, n // 2 + 1))", "d = average(d)")]

    def dropped(self, num_clients: int) -> int:
        return (num_clients - 1) // 2
