"""The simulators as they come, for the speed benchmark: default settings, and a client's usual imports."""

from unittest.mock import patch

from torch import nn

from fltest import Federation


def mlp(channels: int, classes: int) -> nn.Module:
    import torchvision  # noqa: F401  a usual client imports it, and with it torch._dynamo

    return nn.Sequential(nn.Flatten(), nn.Linear(channels * 32 * 32, 128), nn.ReLU(), nn.Linear(128, classes))


def flower(federation: Federation) -> None:
    from fltest.frameworks.flower import launch, modern

    with patch.object(launch, "start_ray", lambda federation: None):
        modern.run(federation)


def nvflare(federation: Federation) -> None:
    from fltest.frameworks.nvflare import server, simulator

    with patch.object(server, "POLL_SECONDS", 0.5):  # the controller's default
        simulator.simulate(simulator.build_job(federation), federation)
