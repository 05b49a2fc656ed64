"""The `nvflare` backend."""

from fltest.federation.facade import Federation


def run(federation: Federation) -> None:
    """Train the cell on NVFlare."""
    if federation.spec.engine == "inprocess":
        from fltest.frameworks.nvflare.inprocess import run_in_process

        run_in_process(federation)
    else:
        from fltest.frameworks.nvflare.simulator import run_in_simulator

        run_in_simulator(federation)
