"""Multi-Krum (Blanchard et al. 2017)."""

from fltest._base.model import Count
from fltest.strategies.krum import Krum


class MultiKrum(Krum):
    """The plain mean of Krum's best `num_selected` (default n − f)."""

    num_selected: Count | None = None

    def selected(self, num_clients: int) -> int:
        return self.num_selected or num_clients - self.num_byzantine
