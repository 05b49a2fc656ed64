"""Each aggregation rule as a float64 formula, written from its definition. NumPy only."""

from fltest.strategies.averaging import FedAvg, FedProx
from fltest.strategies.base import Strategy
from fltest.strategies.clipping import AdaptiveClipping, FixedClipping
from fltest.strategies.coordinatewise import Median, TrimmedMean
from fltest.strategies.krum import Bulyan, Krum, MultiKrum
from fltest.strategies.optimizers import FedAdagrad, FedAdam, FedAvgM, FedYogi

STRATEGIES: dict[str, type[Strategy]] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedavgm": FedAvgM,
    "fedadagrad": FedAdagrad,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "krum": Krum,
    "multi_krum": MultiKrum,
    "bulyan": Bulyan,
    "fixed_clipping": FixedClipping,
    "adaptive_clipping": AdaptiveClipping,
}
