"""Running a Flower app, and recording its clients for the probes."""

import importlib
import pkgutil
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from flwr.client import ClientApp
from flwr.server import Server, ServerApp

from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_seed
from fltest.apps.randomness import seed_globals
from fltest.apps.recording import RoundRecorder
from fltest.config.apps import App
from fltest.config.job import Job
from fltest.config.spec import app_settings
from fltest.federation.status import CellStatus
from fltest.frameworks.flower.app.clients import RUN_ID, FlowerClients, RunConfig, make_context
from fltest.frameworks.flower.app.grid import RecordingGrid
from fltest.frameworks.flower.app.server import ServerListener

SERVER_NODE = 1
_ROUNDS_KEY = re.compile(r"(num[-_])?(server[-_])?rounds")


def run(job: Job, app: App, scratch: Path) -> FlowerClients:
    """Run the app from the working folder, and return its clients."""
    spec, status = job.spec, CellStatus(scratch)
    run_config = {**(app.run_config or {}), **app_settings(spec)}
    rounds = spec.num_rounds if "num_rounds" in spec.stated else None
    if rounds and (keys := list(filter(_ROUNDS_KEY.fullmatch, run_config))):
        run_config, rounds = run_config | dict.fromkeys(keys, rounds), None
    recorder = RoundRecorder(job, scratch)
    clients = FlowerClients(run_config, spec.num_clients, spec.seed, recorder)
    listener = ServerListener(spec, recorder, clients, rounds)
    _prepare_flower(listener, rounds)
    sys.path[:0] = [str(app.folder), *([str(app.folder / "src")] if (app.folder / "src").is_dir() else [])]
    seed_globals(derive_seed(spec.seed, "import"))
    server_app, clients.app = _load(app.components[0], ServerApp), _load(app.components[1], ClientApp)
    seed_globals(derive_seed(spec.seed, "server"))
    server_config = RunConfig(run_config)
    server_app(RecordingGrid(clients, listener, status), make_context(SERVER_NODE, {}, server_config))
    listener.close(None)
    status.add_params({"num_clients": clients.nodes})
    clients.read_by_server = server_config.read
    return clients


def _prepare_flower(listener: ServerListener, rounds: int | None) -> None:
    for module in ("flwr.serverapp.strategy", "flwr.server.strategy"):
        with suppress(ImportError):  # a release may have only one of them
            listener.listen_to(importlib.import_module(module).Strategy)
    with suppress(ImportError):  # in later releases a message takes its sender from here
        identity = importlib.import_module("flwr.supercore.task_identity").TaskIdentity
        identity.task_id, identity.run_id, identity.node_id = 1, RUN_ID, SERVER_NODE
    if rounds:
        fit = Server.fit
        Server.fit = lambda self, num_rounds, timeout: fit(self, rounds, timeout)  # type: ignore[method-assign]


def _load(reference: str, kind: type) -> Any:
    module, _, name = reference.partition(":")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise FLTestError(f"pyproject.toml names {reference}, and the app has no module {module}") from None
        raise
    with suppress(AttributeError):
        if isinstance(found := pkgutil.resolve_name(reference), kind):
            return found
    raise FLTestError(f"pyproject.toml names {reference}, and {module} has no {kind.__name__} called {name}")
