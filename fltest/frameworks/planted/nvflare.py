"""Each fault in NVFlare, by its name."""

from typing import Any
from unittest.mock import patch

import numpy as np
from nvflare.apis.fl_constant import FLMetaKey
from nvflare.app_common.aggregators.weighted_aggregation_helper import WeightedAggregationHelper
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.workflows.fedavg import FedAvg

from fltest._base.arrays import copied
from fltest.federation.facade import Federation
from fltest.frameworks.nvflare.backend import run
from fltest.frameworks.nvflare.site import SETTINGS_KEY, site_index, site_name
from fltest.frameworks.planted.faults import Planted, Replies, Task, as_backend


def _plant_and_run(planted: Planted, federation: Federation) -> None:
    real_load, real_read = FedAvg.load_model, FLModelUtils.from_shareable
    real_add, real_result = WeightedAggregationHelper.add, WeightedAggregationHelper.get_result
    held: Replies = []

    def load(self: Any) -> Any:
        model = real_load(self)
        self.num_rounds, model.params = planted.start(self.num_rounds, model.params)
        model.params = copied(model.params)
        return model

    def read(*arguments: Any) -> Any:
        model = real_read(*arguments)
        if settings := model.meta.get(SETTINGS_KEY):
            shard = site_index(model.meta[FLMetaKey.SITE_NAME])
            task = planted.deliver(Task(model.params, model.current_round + 1, settings["lr"], shard))
            model.params, model.current_round, settings["lr"] = dict(task.weights), task.round - 1, task.lr
            model.meta[FLMetaKey.SITE_NAME] = site_name(task.shard)
        return model

    def add(self: Any, data: Any, weight: float, **names: Any) -> None:
        held.append(({name: np.asarray(array) for name, array in data.items()}, weight))

    def result(self: Any) -> Any:
        def real(replies: Replies) -> Any:
            for place, (weights, count) in enumerate(replies):
                real_add(self, weights, count, site_name(place), 0)
            return {name: np.asarray(array) for name, array in real_result(self).items()}

        replies = held.copy()
        held.clear()
        return planted.aggregate(replies, real)

    with (
        patch.object(FedAvg, "load_model", load),
        patch.object(FLModelUtils, "from_shareable", read),
        patch.object(WeightedAggregationHelper, "add", add),
        patch.object(WeightedAggregationHelper, "get_result", result),
    ):
        run(federation)


def __getattr__(name: str) -> Any:
    return as_backend(name, _plant_and_run)
