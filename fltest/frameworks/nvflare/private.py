"""Every use of NVFlare's private parts."""

from types import SimpleNamespace
from typing import Any

from fltest.frameworks.support import private_imports


def simulator_class() -> Any:
    """NVFlare's simulator, to run from this process."""
    # The public SimEnv starts a new interpreter in a session of its own, and reports no status.
    from nvflare.private.fed.app.simulator.simulator_runner import SimulatorRunner

    return SimulatorRunner


def job_of(recipe: Any) -> Any:
    """A recipe has no public way to add a server component."""
    return recipe._job


def client_api_parts() -> SimpleNamespace:
    """What the simulator's executor uses to talk to a training script."""
    with private_imports("NVFlare"):
        from nvflare.client.in_process.api import TOPIC_GLOBAL_RESULT, TOPIC_LOCAL_RESULT, InProcessClientAPI
        from nvflare.private.fed.utils.fed_utils import nvflare_fobs_initialize

    return SimpleNamespace(
        api=InProcessClientAPI,
        task_topic=TOPIC_GLOBAL_RESULT,
        result_topic=TOPIC_LOCAL_RESULT,
        register_serialisers=nvflare_fobs_initialize,
    )
