"""What a site does with one task, through the Client API."""

from typing import Any

import torch
from nvflare.apis.fl_constant import FLMetaKey
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_common.app_constant import AlgorithmConstants

from fltest.federation.facade import Federation

SETTINGS_KEY = "fltest_settings"


def site_name(index: int) -> str:
    """The simulator's name for a client."""
    return f"site-{index + 1}"


def site_index(name: str) -> int:
    """The client of that name."""
    return int(name.removeprefix("site-")) - 1


def serve_task(api: Any, federation: Federation) -> None:
    """Receive one task, train, and send the result."""
    task = api.receive()
    weights, count = federation.client(site_index(task.meta[FLMetaKey.SITE_NAME]), api.get_site_name()).fit(
        {name: tensor.numpy() for name, tensor in task.params.items()},
        task.current_round + 1,
        {**task.meta[SETTINGS_KEY], "proximal_mu": task.meta.get(AlgorithmConstants.FEDPROX_MU, 0.0)},
    )
    params = {name: torch.from_numpy(array) for name, array in weights.items()}
    # NVFlare weights by this key whatever it counts, and silently by 1 without it.
    api.send(FLModel(params=params, params_type=ParamsType.FULL, meta={FLMetaKey.NUM_STEPS_CURRENT_ROUND: count}))
