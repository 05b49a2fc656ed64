"""Each finding again with the framework alone: nothing of FLTest is imported.

Run it to print (what the definition gives, what the framework gave). Each function is named as its config.
"""

import logging
import math
import os
from types import SimpleNamespace

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from flwr.supercore.task_identity import TaskIdentity


def flower_round(strategy, model, replies, counts=None, number=1):
    """One round of a Message API strategy. Models are lists of arrays, or of numbers."""

    def record(arrays):
        floats = [np.atleast_1d(np.float32(a)) if isinstance(a, float) else np.asarray(a) for a in arrays]
        return ArrayRecord({str(place): Array(array) for place, array in enumerate(floats)})

    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    grid = SimpleNamespace(get_node_ids=lambda: range(2, 2 + len(replies)))
    tasks = strategy.configure_train(number, record(model), ConfigRecord(), grid)
    answers = [
        Message(RecordDict({"arrays": record(reply), "metrics": MetricRecord({"num-examples": count})}), reply_to=task)
        for task, reply, count in zip(tasks, replies, counts or [1] * len(replies), strict=True)
    ]
    return strategy.aggregate_train(number, answers)[0].to_numpy_ndarrays()


def flower_adam_bias_correction():
    (step,) = flower_round(flower.FedAdam(eta=1.0, beta_1=0.9, beta_2=0.99, tau=1e-9), [0.0], [[1.0], [1.0]])
    return 0.1 / math.sqrt(0.01), step.item()


def flower_clipping_wrong_way():
    strategy = flower.DifferentialPrivacyServerSideAdaptiveClipping(flower.FedAvg(), 0, 2, initial_clipping_norm=1)
    flower_round(strategy, [0.0], [[5.0], [5.0]])  # both are clipped, so the norm must grow
    return math.exp(-0.2 * (0 - 0.5)), strategy.clipping_norm


def flower_noise_for_next_norm():
    np.random.seed(0)
    strategy = flower.DifferentialPrivacyServerSideAdaptiveClipping(
        flower.FedAvg(), 0.001, 2, initial_clipping_norm=1, clipped_count_stddev=0.01
    )
    ones = np.ones(10**6, np.float32)
    (result,) = flower_round(strategy, [0 * ones], [[ones], [ones]])
    return 1.0, float(result.std() / (strategy.noise_multiplier * 1 / 2))  # in units of z·C/n


def flower_counters_in_norm():
    strategy = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 0, 1.0, 2)
    weight, _ = flower_round(strategy, [0.0, 0], [[0.5, 100], [0.5, 100]])  # 0.5 is within the norm
    return 0.5, weight.item()


def flower_clipping_zero_update():
    strategy = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 0, 1.0, 2)
    try:
        return 0.25, flower_round(strategy, [0.0], [[0.0], [0.5]])[0].item()
    except ZeroDivisionError:
        return 0.25, "ZeroDivisionError"


def flower_momentum_on_buffers():
    strategy, variance = flower.FedAvgM(server_momentum=0.9), [1.0]
    for number in (1, 2):  # every client reports a running variance of 0.1
        variance = flower_round(strategy, variance, [[0.1], [0.1]], number=number)
    return 0.1, variance[0].item()


def flower_counters_zeroed():
    from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server.strategy import FedAvg

    reply = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([np.array(10)]), 1, {})
    parameters, _ = FedAvg().aggregate_fit(1, [(None, reply), (None, reply)], [])
    return 10, parameters_to_ndarrays(parameters)[0].item()


def flower_multi_krum_weighted():
    strategy = flower.MultiKrum(num_malicious_nodes=1, num_nodes_to_select=3)
    (mean,) = flower_round(strategy, [0.0], [[0.0], [1.0], [2.0], [50.0]], counts=[1, 1, 1000, 1])
    return 1.0, mean.item()


def flower_bulyan_one_pass():
    from flwr.server.strategy.aggregate import aggregate_bulyan, aggregate_krum

    points = [0.0, 1.0, 3.0, 7.0, 12.0, 20.0, 21.0]
    pairs = [([np.array([point])], 1) for point in points]
    one_at_a_time = aggregate_bulyan(pairs, 1, aggregate_krum, to_keep=0)  # the legacy API's
    (one_pass,) = flower_round(flower.Bulyan(num_malicious_nodes=1), [0.0], [[point] for point in points])
    return one_at_a_time[0].item(), one_pass.item()


def flower_krum_cancellation():
    offsets = [9e-3, 0.0, 1e-3, 1.5e-3, 3e-3]  # the first is the outlier
    replies = [[100.0, offset] for offset in offsets]  # beside one large weight that all share
    _, chosen = flower_round(flower.Krum(num_malicious_nodes=1), [100.0, 0.0], replies)
    return 1e-3, chosen.item()


def flower_counters_in_distance():
    replies = [[0.0, 10], [0.1, 50], [0.2, 90], [0.4, 30], [5.0, 31]]  # the last weight is the outlier
    weight, _ = flower_round(flower.Krum(num_malicious_nodes=1), [0.0, 0], replies)
    return 0.1, weight.item()


def flower_median_nan():
    (median,) = flower_round(flower.FedMedian(), [0.0], [[1.0], [1.0], [math.nan]])
    return 1.0, median.item()


def flower_krum_nan():
    from flwr.server.strategy.aggregate import aggregate_krum

    (chosen,) = aggregate_krum([([np.array([point])], 1) for point in (1.0, 1.0, 1.0, math.nan)], 1, to_keep=0)
    return 1.0, chosen.item()


def flower_krum_mask():
    replies = [[point, -math.inf] for point in (50.0, 0.0, 1.0, 1.5, 3.0)]  # the first is the outlier
    chosen, _ = flower_round(flower.Krum(num_malicious_nodes=1), [0.0, -math.inf], replies)
    return 1.0, chosen.item()


def flower_clipping_nan():
    strategy = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 0, 1.0, 2)
    weight, _ = flower_round(strategy, [0.0, 0.0], [[1.0, 0.0], [1000.0, math.nan]])
    return 0.5, weight.item()


def flower_mask_made_nan():
    (mask,) = flower_round(flower.FedAvgM(server_momentum=0.9), [-math.inf], [[-math.inf], [-math.inf]])
    return -math.inf, mask.item()


def flower_adam_float64():
    (step,) = flower_round(flower.FedAdam(), [0.0], [[1.0], [1.0]])
    return "float32", step.dtype.name


def flower_counters_as_floats():
    (counter,) = flower_round(flower.FedAvg(), [0], [[10], [10]])
    return "int64", counter.dtype.name


def fedopt_round(model, loaded, difference):
    """One step of FedOpt with SGD at a rate of 2, after the persistor has `loaded` those weights."""
    import torch
    from nvflare.apis.dxo import DXO, DataKind
    from nvflare.apis.fl_context import FLContext
    from nvflare.app_common.abstract.model import ModelLearnableKey, make_model_learnable
    from nvflare.app_common.app_constant import AppConstants
    from nvflare.app_opt.pt.fedopt import PTFedOptModelShareableGenerator

    server, context = (
        PTFedOptModelShareableGenerator(optimizer_args={"path": "torch.optim.SGD"}, device="cpu"),
        FLContext(),
    )
    server.model, server.optimizer = model, torch.optim.SGD(model.parameters(), lr=2.0)
    loaded, difference = ({name: np.float32([value]) for name, value in one.items()} for one in (loaded, difference))
    context.set_prop(AppConstants.GLOBAL_MODEL, make_model_learnable(loaded, {}), private=True, sticky=False)
    result = server.shareable_to_learnable(DXO(DataKind.WEIGHT_DIFF, difference).to_shareable(), context)
    return {name: array.item() for name, array in result[ModelLearnableKey.WEIGHTS].items()}


def nvflare_initial_ckpt():
    import torch

    return 5.0 + 2, fedopt_round(torch.nn.ParameterDict({"x": torch.zeros(1)}), {"x": 5.0}, {"x": 1.0})["x"]


def nvflare_tied_weights():
    import torch

    shared = torch.nn.Parameter(torch.zeros(1))
    model = torch.nn.ParameterDict({"first": shared, "second": shared})
    return 2.0, fedopt_round(model, dict.fromkeys(model, 0.0), dict.fromkeys(model, 1.0))["second"]


def nvflare_mask_made_nan():
    import torch
    from nvflare.client.utils import numerical_params_diff

    model = {"mask": torch.tensor([-math.inf])}
    return -math.inf, (model["mask"] + numerical_params_diff(model, model)["mask"]).item()


def nvflare_bool_buffer():
    import torch
    from nvflare.client.utils import numerical_params_diff

    model = {"flags": torch.tensor([True])}
    try:
        return 0, numerical_params_diff(model, model)["flags"].item()
    except RuntimeError:
        return 0, "RuntimeError"


FINDINGS = {name: check for name, check in globals().items() if "_" in name and name.startswith(("flower", "nvflare"))}
del FINDINGS["flower_round"]

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for name, check in FINDINGS.items():
        print(name, *check())
