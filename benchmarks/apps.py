"""What `fltest audit APP` costs, against the same app unrecorded. Usage: python benchmarks/apps.py"""

import importlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from harness import machine, timed

from fltest.cell.sandbox import enter_sandbox, make_scratch
from fltest.config.apps import describe_app

APPS = Path(__file__).parents[1] / "config" / "examples" / "apps"


def run_flower_app(engine: str, nodes: int, epochs: int) -> None:
    """In this process with no recording, or on Flower's simulation with its default settings."""
    scratch = make_scratch()
    enter_sandbox(scratch, "cpu")
    sys.path.append(str(APPS / "flower_app"))
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp

    run_config = {**describe_app("flower_app", str(APPS)).run_config, "local-epochs": epochs}

    def configured(message, context, call_next):
        context.run_config = run_config
        return importlib.import_module("sites.client_app").app(message, context)

    def main(grid, context):
        context.run_config = run_config
        importlib.import_module("sites.server_app").app(grid, context)

    server, client = ServerApp(), ClientApp(client_fn=lambda context: None, mods=[configured])
    server.main()(main)
    if engine == "inprocess":
        importlib.import_module("fltest.frameworks.flower.inprocess").run_in_process(
            server, client, nodes, serialises=True
        )
    else:
        with patch.dict("os.environ", PYTHONPATH=sys.path[-1]):
            importlib.import_module("flwr.simulation").run_simulation(server, client, nodes)
    shutil.rmtree(scratch, ignore_errors=True)


def row(app: str, audit: float, own: float | None, stock: float) -> None:
    against_own = f"{own:.0f} s: {audit / own:.2f}" if own else ""
    print(f"| {app} | {audit:.0f} s | {against_own} | {stock:.0f} s: {audit / stock:.2f} |", flush=True)


def main(folder: Path) -> None:
    print(f"{machine()}\n\n| App | `fltest audit` | In process (target ≤ 2) | Stock simulation (target < 1) |")
    print("|---|---|---|---|")
    for nodes, epochs in ((2, 2), (2, 200), (10, 20)):
        flags = ("--nodes", nodes, "--run-config", f"local-epochs={epochs}")
        audit = timed(folder, "fltest", "audit", APPS / "flower_app", *flags).seconds
        own, stock = (timed(folder, "python", __file__, way, nodes, epochs).seconds for way in ("inprocess", "stock"))
        row(f"`flower_app`, {nodes} nodes, {epochs} epochs", audit, own, stock)
    job = shutil.copytree(APPS / "nvflare_job", folder / "job")
    with patch.dict("os.environ", NVFLARE_SIMULATOR_WORKSPACE_ROOT=str(folder / "workspace")):
        stock = timed(job, "python", "job.py").seconds
    row("`nvflare_job`, 2 sites", timed(folder, "fltest", "audit", APPS / "nvflare_job").seconds, None, stock)


if __name__ == "__main__":
    if sys.argv[1:]:
        run_flower_app(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
