"""Running a ServerApp and a ClientApp on the spec's engine."""

from typing import Any

import numpy as np

from fltest._base.seeds import derive_seed
from fltest.federation.facade import Federation
from fltest.frameworks.support import seed_sampler

RAY_ATTEMPTS = 3


def launch(federation: Federation, server_app: Any, client_app: Any) -> None:
    """Run both apps to the end."""
    spec = federation.spec
    # Flower's DP wrappers draw their noise from NumPy's global generator.
    np.random.seed(derive_seed(spec.seed, "server noise") % 2**32)
    seed_sampler(federation._cell)
    if spec.engine == "inprocess":
        from fltest.frameworks.flower.inprocess import run_in_process

        run_in_process(server_app, client_app, spec.num_clients, serialises=federation._cell.serialises)
        return
    # Deprecated, but its successor `flwr run` leaves a SuperLink running and exits 0 after an error.
    from flwr.simulation import run_simulation

    run_simulation(server_app, client_app, spec.num_clients, backend_config=start_ray(federation))


def start_ray(federation: Federation) -> dict[str, Any]:
    """Start a small Ray for Flower to find running, and return the backend config that fits it."""
    import ray

    gpus = int(federation.spec.device == "cuda")
    model_bytes = sum(array.nbytes for array in federation.initial_weights().values())
    for attempts_left in reversed(range(RAY_ATTEMPTS)):
        try:
            ray.init(
                address="local",
                num_cpus=1,
                num_gpus=gpus,
                include_dashboard=False,
                object_store_memory=max(100 * 2**20, 8 * model_bytes),
                _temp_dir=str(federation.scratch / "ray"),
            )
            break
        except Exception as error:  # Ray raises nothing narrower
            # Its start has a fixed time limit, which a busy machine misses. That says nothing about Flower.
            if not attempts_left or "timed out during startup" not in str(error):
                raise
            federation._cell.add_warning("Ray timed out while starting, and was started again")
            ray.shutdown()
    return {"client_resources": {"num_cpus": 1, "num_gpus": gpus}}
