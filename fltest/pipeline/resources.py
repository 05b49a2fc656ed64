"""What a cell asks its scheduler for."""

import math

from fltest.config.spec import RunSpec, uses_simulator

PROCESS_MB = 700  # an interpreter with torch
RAY_MB = 1200
# The framework and the audit each hold every client's model, the audit partly in float64.
MB_PER_CLIENT = {"ResNet18": 270}


def resources_for(spec: RunSpec, *, on_cluster: bool) -> dict[str, int]:
    simulator = uses_simulator(spec)
    memory = PROCESS_MB + 300 + (spec.num_clients + 2) * MB_PER_CLIENT.get(spec.model_name, 10)
    if simulator:
        memory += PROCESS_MB * spec.num_clients if spec.framework == "nvflare" else PROCESS_MB + RAY_MB
    return {
        # A simulator waits much of the time, so on a shared machine it counts as one core.
        "threads": 2 if simulator and on_cluster else 1,
        "mem_mb": memory,
        "runtime": math.ceil(spec.timeout / 60) + 5,  # minutes; the cell's own timeout comes first, and says why
        "gpu": int(spec.device == "cuda"),
        # NVFlare starts all its clients at once, and three of them keep a core busy.
        "simulators": math.ceil(spec.num_clients / 3) if simulator and spec.framework == "nvflare" else int(simulator),
    }
