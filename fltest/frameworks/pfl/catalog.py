"""pfl's algorithm, central optimizer and postprocessors for each strategy. Imports no pfl."""

from typing import Any

from fltest.frameworks.calls import Call, Name
from fltest.frameworks.torch_optimizers import torch_optimizer
from fltest.strategies import Strategy
from fltest.strategies.adaptive_clipping import AdaptiveClipping
from fltest.strategies.fedavg import FedAvg
from fltest.strategies.fedprox import FedProx
from fltest.strategies.fixed_clipping import FixedClipping
from fltest.strategies.local_dp import LocalDp
from fltest.strategies.scaffold import Scaffold

_MECHANISMS = "pfl.privacy.privacy_mechanism"
_GAUSSIAN = "pfl.privacy.gaussian_mechanism.GaussianMechanism"
_BY_EXAMPLES = Call("pfl.aggregate.weighting.WeightByDatapoints")


def has_algorithm(strategy: Strategy) -> bool:
    """Whether pfl has this strategy, with these parameters."""
    if isinstance(strategy, FixedClipping):
        # Its central noise and its count go into the weighted sum, so they are as defined for equal weights only.
        return strategy.equal_weights or not (strategy.noise_multiplier or isinstance(strategy, AdaptiveClipping))
    return type(strategy) in (FedAvg, FedProx, Scaffold, LocalDp) or torch_optimizer(strategy) is not None


def central_optimizer(strategy: Strategy) -> tuple[str, dict[str, Any]]:
    """The name of its class in torch.optim, and its arguments."""
    return torch_optimizer(strategy) or ("SGD", {"lr": strategy.eta if isinstance(strategy, Scaffold) else 1.0})


def postprocessors(strategy: Strategy) -> list[Call]:
    """What each user's statistics pass through. Weighting comes last, as clipping would undo it."""
    weighting = [] if isinstance(strategy, Scaffold) or getattr(strategy, "equal_weights", False) else [_BY_EXAMPLES]
    match strategy:
        case AdaptiveClipping():
            noise = {"relative_noise_stddev": strategy.noise_multiplier}
            arguments = {
                "make_gaussian_mechanism": Call("functools.partial", Name(_GAUSSIAN), **noise),
                "initial_clipping_bound": strategy.clip_norm,
                "clipping_indicator_noise_stddev": 2 * strategy.count_stddev,  # its indicator is ±1
                "adaptive_clipping_norm_quantile": strategy.target_quantile,
                "log_space_step_size": strategy.eta,
            }
            return [Call("pfl.privacy.adaptive_clipping.AdaptiveClippingGaussianMechanism", **arguments)]
        case FixedClipping() if strategy.noise_multiplier:
            mechanism = Call(_GAUSSIAN, strategy.clip_norm, strategy.noise_multiplier)
            return [Call(f"{_MECHANISMS}.CentrallyAppliedPrivacyMechanism", mechanism)]
        case FixedClipping():
            return [Call(f"{_MECHANISMS}.NormClippingOnly", 2, strategy.clip_norm), *weighting]
        case LocalDp():
            return [Call(_GAUSSIAN, strategy.clip_norm, strategy.noise_on_each / strategy.clip_norm), *weighting]
    return weighting
