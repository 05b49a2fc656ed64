"""The coordinate-wise median (Yin et al. 2018)."""

from fltest.strategies._coordinatewise import Coordinatewise


class Median(Coordinatewise):
    """The median, by coordinate."""

    def dropped(self, num_clients: int) -> int:
        return (num_clients - 1) // 2
