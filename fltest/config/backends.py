"""What is known of each backend without importing it."""

from dataclasses import dataclass

from fltest.config.choices import StrategyChoice
from fltest.strategies import STRATEGIES


@dataclass(frozen=True)
class Backend:
    module: str  # has `run(federation)`
    distribution: str | None = None
    extra: str | None = None
    built_in: tuple[str, ...] = ()


BACKENDS = {
    "reference": Backend("fltest.frameworks.reference"),
    "flwr": Backend("fltest.frameworks.flower.modern", "flwr", "flower", tuple(STRATEGIES)),
    "flwr_legacy": Backend("fltest.frameworks.flower.legacy", "flwr", "flower", tuple(STRATEGIES)),
    "nvflare": Backend(
        "fltest.frameworks.nvflare.backend",
        "nvflare",
        "nvflare",
        ("fedavg", "fedprox", "fedavgm", "fedadagrad", "fedadam"),
    ),
}
ALIASES = {"flower": "flwr", "flare": "nvflare", "flower_legacy": "flwr_legacy"}


def is_built_in(framework: str, strategy: StrategyChoice) -> bool:
    """Whether the framework has a class for this strategy that takes these parameters."""
    if framework not in BACKENDS or strategy.name not in BACKENDS[framework].built_in:
        return False
    if strategy.name == "fedadagrad" and strategy.params["beta_1"]:
        return False
    return not strategy.params.get("initial_v") or (framework, strategy.name) == ("nvflare", "fedadagrad")
