"""The job's server components. NVFlare rebuilds each from its arguments, so they take the scratch folder."""

from typing import Any

import numpy as np
import torch
from nvflare.apis.dxo import DataKind, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey, ReservedKey
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType

from fltest.config.spec import RunSpec
from fltest.federation.facade import Federation, open_federation
from fltest.frameworks.nvflare.catalog import uses_recipe
from fltest.frameworks.nvflare.site import SETTINGS_KEY, site_index

POLL_SECONDS = 0.02


class JobModel(torch.nn.Module):  # type: ignore[misc,unused-ignore]
    """The task's tensors under their own names, in a class that a job can rebuild from its path.

    Like any model that a job rebuilds, it does not hold the initial weights: those are in the checkpoint.
    """

    def __init__(self, scratch: str) -> None:
        super().__init__()
        self.scratch = scratch
        shared, made = open_federation(scratch)._cell.shared, {}
        for name, array in shared.initial.items():
            tensor = torch.from_numpy(np.zeros_like(array))
            made[name] = torch.nn.Parameter(tensor) if name in shared.layout.trainable else tensor
            *path, last = name.split(".")
            owner: Any = self
            for step in path:
                owner = owner._modules.setdefault(step, torch.nn.Module())
            (owner._parameters if name in shared.layout.trainable else owner._buffers)[last] = made[
                shared.tied_to[name]
            ]


def _give_fedopt_its_weights(federation: Federation, model: torch.nn.Module) -> None:
    """Without this, FedOpt's first step would throw the initial weights away, and no round could be compared."""
    initial = federation.initial_weights()
    if all(np.array_equal(parameter.detach(), initial[name]) for name, parameter in model.named_parameters()):
        return
    model.load_state_dict({name: torch.from_numpy(array) for name, array in initial.items()})
    federation._cell.add_warning(
        "NVFlare's FedOpt does not load `initial_ckpt` into the model that it steps, so a job of yours loses its "
        "initial weights in round 1; FLTest loaded them for it"
    )


class RoundListener(FLComponent):
    """Adds the clients' settings to each task, and passes on each global model and any fatal error."""

    def __init__(self, scratch: str) -> None:
        super().__init__()
        self.scratch = scratch

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        federation = open_federation(self.scratch)
        if event_type == AppEventType.BEFORE_TRAIN_TASK:
            if fl_ctx.get_prop(AppConstants.CURRENT_ROUND) == 0 and uses_recipe(federation.spec):
                _give_fedopt_its_weights(federation, fl_ctx.get_engine().get_component("model"))
            task = fl_ctx.get_prop(AppConstants.TRAIN_SHAREABLE)
            data = from_shareable(task)
            data.set_meta_prop(SETTINGS_KEY, federation.settings())
            data.update_shareable(task)
        elif event_type == AppEventType.AFTER_LEARNABLE_PERSIST:
            federation.on_round(fl_ctx.get_prop(AppConstants.GLOBAL_MODEL)[ModelLearnableKey.WEIGHTS])
        elif event_type == EventType.FATAL_SYSTEM_ERROR:
            federation._cell.add_error(f"NVFlare stopped: {fl_ctx.get_prop(FLContextKey.EVENT_DATA)}")


class OrderedAccumulator(InTimeAccumulateWeightedAggregator):
    """FedOpt's own aggregator, fed in client order."""

    def __init__(self, expected_data_kind: DataKind = DataKind.WEIGHT_DIFF) -> None:
        super().__init__(expected_data_kind=expected_data_kind)
        self._held: list[Any] = []

    def accept(self, shareable: Any, fl_ctx: Any) -> bool:
        self._held.append(shareable)
        return True

    def aggregate(self, fl_ctx: Any) -> Any:
        held, self._held = self._held, []
        for reply in sorted(held, key=lambda reply: site_index(reply.get_peer_prop(ReservedKey.IDENTITY_NAME, ""))):
            super().accept(reply, fl_ctx)
        return super().aggregate(fl_ctx)


def fedopt_aggregator(spec: RunSpec) -> Any:
    """FedOpt's aggregator, for the spec's reply order."""
    kind = OrderedAccumulator if spec.reply_order == "client" else InTimeAccumulateWeightedAggregator
    return kind(expected_data_kind=DataKind.WEIGHT_DIFF)
