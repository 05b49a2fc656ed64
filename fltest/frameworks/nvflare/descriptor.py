"""The descriptor of NVFlare."""

import math

from fltest.config.descriptor import ABILITIES, Backend, Engine
from fltest.config.spec import RunSpec
from fltest.frameworks.nvflare.catalog import has_workflow, server_optimizer

CLIENT_MB = 700  # the simulator starts an interpreter with torch for each


def _preload(spec: RunSpec) -> list[str]:
    # FedOpt's torch.optim classes import torch._dynamo.
    return [f"fltest.frameworks.nvflare.{spec.engine}", *(["torch._dynamo"] if server_optimizer(spec) else [])]


NVFLARE = Backend(
    run="fltest.frameworks.nvflare.backend:run",
    aliases=["flare"],
    framework="nvflare",
    requirement="nvflare",
    engines={
        "simulator": Engine(
            packages=["nvflare"],
            preload=_preload,
            memory_mb=lambda spec: CLIENT_MB * spec.num_clients,
            # It starts all its clients at once, and three of them keep a core busy.
            simulators=lambda spec: math.ceil(spec.num_clients / 3),
        ),
        "inprocess": Engine(
            packages=["nvflare"], preload=_preload, memory_mb=lambda spec: 0, simulators=lambda spec: 0
        ),
    },
    owns=lambda strategy: has_workflow(strategy.definition()),
    takes_implementation=True,
    _abilities=ABILITIES,
)
