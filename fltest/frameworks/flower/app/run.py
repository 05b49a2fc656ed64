"""Running a Flower app or script, and recording its clients for the probes."""

import importlib
import logging
import pkgutil
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from flwr.server import ServerConfig

from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_seed
from fltest.apps import debugging
from fltest.apps.randomness import seed_globals
from fltest.apps.recording import RoundRecorder
from fltest.config.apps import App
from fltest.config.job import Job
from fltest.config.spec import RunSpec, app_settings, command_of
from fltest.federation.status import CellStatus
from fltest.frameworks.flower.app.clients import FlowerClients
from fltest.frameworks.flower.app.contexts import RUN_ID, SERVER_NODE
from fltest.frameworks.flower.app.courier import Courier
from fltest.frameworks.flower.app.grid import RecordingGrid, require_grid
from fltest.frameworks.flower.app.inbox import Inbox
from fltest.frameworks.flower.app.inside import look_inside_clients
from fltest.frameworks.flower.app.nodes import LocalNodes
from fltest.frameworks.flower.app.releases import found
from fltest.frameworks.flower.app.scripts import Script
from fltest.frameworks.flower.app.server import ServerListener

_ROUNDS_KEY = re.compile(r"(num[-_])?(server[-_])?rounds")


def run(job: Job, app: App, scratch: Path) -> FlowerClients:
    """Run the app from the working folder, and return its clients."""
    spec, status = job.spec, CellStatus(scratch)
    run_config = {**(app.run_config or {}), **app_settings(spec)} if app.components else {}
    rounds = spec.num_rounds if "num_rounds" in spec.stated else None
    if rounds and (keys := list(filter(_ROUNDS_KEY.fullmatch, run_config))):
        run_config, rounds = run_config | dict.fromkeys(keys, rounds), None
    recorder = RoundRecorder(job, scratch)
    clients = FlowerClients(spec, run_config, recorder)
    courier = Courier(clients, ServerListener(spec, recorder, clients, rounds), status, Inbox(spec))
    _prepare_flower(rounds)
    if (focus := debugging.focus()) and debugging.recorded(focus.cause):
        logging.disable(logging.INFO)  # the server would announce round 1, whichever round the call is of
    try:
        if app.components:
            _run_components(spec, app, courier)
        else:
            script = Script(spec, command_of(spec, app), courier)
            seed_globals(derive_seed(spec.seed, "server"))
            script.run()
    except BaseException:
        clients.tape.keep_crash()
        raise
    courier.listener.finish()
    clients.tape.end_round()
    status.add_params({"num_clients": clients.count})
    return clients


def _prepare_flower(rounds: int | None) -> None:
    look_inside_clients()
    if identity := found("flwr.supercore.task_identity:TaskIdentity"):  # a message takes its sender from here
        identity.task_id, identity.run_id, identity.node_id = 1, RUN_ID, SERVER_NODE
    if rounds:  # every legacy server and workflow reads it here
        ServerConfig.num_rounds = property(lambda config: rounds, lambda config, value: None)  # type: ignore[assignment]


def _run_components(spec: RunSpec, app: App, courier: Courier) -> None:
    require_grid("an app in a pyproject.toml", (1, 10))
    sys.path[:0] = [str(app.folder), *([str(app.folder / "src")] if (app.folder / "src").is_dir() else [])]
    seed_globals(derive_seed(spec.seed, "import"))
    server_app = _load(app.components[0], found("flwr.server:ServerApp"))
    kind = found("flwr.client:ClientApp")
    nodes = LocalNodes(lambda version: _load(app.components[1], kind), spec.seed, courier.status)
    nodes.run(0, None, lambda client_app: None, is_probe=False)  # a broken one fails at once
    courier.clients.connect(nodes)
    seed_globals(derive_seed(spec.seed, "server"))
    RecordingGrid(courier).serve(server_app)


def _load(reference: str, kind: type) -> Any:
    module, _, name = reference.partition(":")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if f"{module}.".startswith(f"{error.name}."):
            raise FLTestError(f"pyproject.toml names {reference}, and the app has no module {module}") from None
        raise
    with suppress(AttributeError):
        if isinstance(component := pkgutil.resolve_name(reference), kind):
            return component
    raise FLTestError(f"pyproject.toml names {reference}, and {module} has no {kind.__name__} called {name}")
