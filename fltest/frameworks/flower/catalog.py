"""Flower's class for each strategy, with every parameter passed explicitly."""

from types import ModuleType
from typing import Any

from fltest.config.spec import RunSpec
from fltest.frameworks.support import build_implementation


def _class_and_arguments(spec: RunSpec, *, legacy: bool) -> tuple[str, dict[str, Any]]:
    name, params, clients = spec.strategy.name, spec.strategy.params, spec.num_clients
    malicious = {"num_malicious_clients" if legacy else "num_malicious_nodes": params.get("num_byzantine")}
    match name:
        case "fedprox":
            return "FedProx", {"proximal_mu": params["mu"]}
        case "fedavgm":
            return "FedAvgM", {"server_learning_rate": params["eta"], "server_momentum": params["beta"]}
        case "fedadagrad":
            return "FedAdagrad", {"eta": params["eta"], "eta_l": spec.client_lr, "tau": params["tau"]}
        case "fedadam" | "fedyogi":
            arguments = {key: params[key] for key in ("eta", "beta_1", "beta_2", "tau")}
            return "FedAdam" if name == "fedadam" else "FedYogi", {**arguments, "eta_l": spec.client_lr}
        case "median":
            return "FedMedian", {}
        case "trimmed_mean":
            # Flower cuts int(beta·n) from each end; the quarter keeps rounding from losing one.
            return "FedTrimmedAvg", {"beta": (params["trim"] + 0.25) / clients}
        case "krum":
            return "Krum", {**malicious, "num_clients_to_keep": 0} if legacy else malicious
        case "multi_krum":
            count = params["num_selected"] or clients - params["num_byzantine"]
            if legacy:
                return "Krum", {**malicious, "num_clients_to_keep": count}
            return "MultiKrum", {**malicious, "num_nodes_to_select": count}
        case "bulyan":
            return "Bulyan", {**malicious, "to_keep": 0} if legacy else malicious
    return "FedAvg", {}


def build_strategy(strategies: ModuleType, spec: RunSpec, options: dict[str, Any], *, legacy: bool) -> Any:
    """`strategies` is Flower's module of them; `options` are the arguments that all of them take."""
    class_name, arguments = _class_and_arguments(spec, legacy=legacy)
    if spec.implementation:
        return build_implementation(spec, strategies.Strategy, options | arguments)
    strategy = getattr(strategies, class_name)(**options, **arguments)
    params = spec.strategy.params
    privacy = {"noise_multiplier": params.get("noise_multiplier"), "num_sampled_clients": spec.num_clients}
    if spec.strategy.name == "fixed_clipping":
        return strategies.DifferentialPrivacyServerSideFixedClipping(
            strategy, clipping_norm=params["clip_norm"], **privacy
        )
    if spec.strategy.name == "adaptive_clipping":
        return strategies.DifferentialPrivacyServerSideAdaptiveClipping(
            strategy,
            initial_clipping_norm=params["clip_norm"],
            target_clipped_quantile=params["target_quantile"],
            clip_norm_lr=params["eta"],
            clipped_count_stddev=params["count_stddev"],
            **privacy,
        )
    return strategy
