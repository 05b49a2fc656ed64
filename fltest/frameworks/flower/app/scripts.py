"""Running a script that starts its federation itself. Flower's functions for that are replaced by FLTest's own.

Only the transport is replaced: the script's server, strategy and clients are the real ones.
"""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, NoReturn

from fltest._base.errors import CannotRunError
from fltest.apps.commands import run_as_main
from fltest.apps.errors import note_error
from fltest.config.commands import Command, read_command
from fltest.config.spec import RunSpec, app_launch
from fltest.frameworks.flower.app.courier import Courier
from fltest.frameworks.flower.app.grid import RecordingGrid, require_grid
from fltest.frameworks.flower.app.legacy import HAS_RANDOM_IDS, LegacyApp, run_server
from fltest.frameworks.flower.app.nodes import SimulatedNodes
from fltest.frameworks.flower.app.programs import ClientPrograms
from fltest.frameworks.flower.app.releases import found, replace_function

_BOTH = 'fltest audit --client "python client.py …" --nodes 2 -- python server.py'


class Script:
    """Make it before any code of the app's has run."""

    def __init__(self, spec: RunSpec, command: Command, courier: Courier) -> None:
        self._spec, self._command, self._courier = spec, command, courier
        self._has_started = False
        self._programs = None
        if client := app_launch(spec).client:
            commands = [read_command(client, index) for index in range(spec.num_clients)]
            self._programs = ClientPrograms(commands, spec.seed, courier.status)

    def run(self) -> None:
        """Run the command to its end."""
        self._replace("flwr.simulation", "start_simulation", self._start_simulation)
        self._replace("flwr.simulation", "run_simulation", self._run_simulation)
        self._replace("flwr.server", "start_server", self._start_server)
        for name in ("start_client", "start_numpy_client"):
            self._replace("flwr.client", name, self._start_client)
        run_as_main(self._command)
        if not self._has_started:
            raise CannotRunError(
                f"{self._command.target} ended, and its own process called none of Flower's start_simulation, "
                "run_simulation and start_server; a loop without a framework can write a trace with fltest.Recorder"
            )

    def _replace(self, module: str, name: str, start: Callable[[dict[str, Any]], Any]) -> None:
        original, process = found(f"{module}:{name}"), os.getpid()

        @functools.wraps(original)
        def replacement(*arguments: Any, **options: Any) -> Any:
            try:
                if os.getpid() != process:
                    raise CannotRunError(
                        f"the script calls {name} in another process; audit each program by itself: {_BOTH}"
                    )
                self._has_started, bound = True, inspect.signature(original).bind(*arguments, **options).arguments
                return start(bound.get("kwargs") or bound)
            except BaseException as error:  # the script might catch it, and go on
                self._courier.clients.tape.keep_crash()
                note_error(self._courier.status, error)
                raise

        replace_function(module, name, replacement)

    def _simulate(self, app: Any, count: int, *, partition: type) -> None:
        if self._programs:
            raise CannotRunError(f"{self._command.target} simulates its clients itself; leave --client out")
        if "num_clients" in self._spec.stated and count != self._spec.num_clients:
            raise CannotRunError(
                f"the script chooses its {count} clients itself; use its own arguments, and not --nodes"
            )
        nodes = SimulatedNodes(app, self._spec.seed, self._courier.status)
        self._courier.clients.connect(nodes, count, partition=partition)

    def _start_simulation(self, given: dict[str, Any]) -> Any:
        ids = given.get("clients_ids") or [str(client) for client in range(given["num_clients"])]
        if HAS_RANDOM_IDS and given.get("clients_ids"):
            raise TypeError("start_simulation no longer takes clients_ids, since Flower 1.10")
        self._simulate(LegacyApp(given["client_fn"]), len(ids), partition=str)
        random_ids = [str(self._courier.clients.node_id(client)) for client in range(len(ids))]
        return run_server(self._courier, random_ids if HAS_RANDOM_IDS else list(ids), given)

    def _run_simulation(self, given: dict[str, Any]) -> None:
        require_grid("run_simulation", (1, 9))
        self._simulate(given["client_app"], given["num_supernodes"], partition=int)
        RecordingGrid(self._courier).serve(given["server_app"])

    def _start_server(self, given: dict[str, Any]) -> Any:
        if not self._programs:
            raise CannotRunError(f"{self._command.target} waits for client programs; name theirs too, as in: {_BOTH}")
        clients, programs, self._programs = self._courier.clients, self._programs, None
        programs.start()
        clients.connect(programs, clients.count)
        return run_server(self._courier, [f"{clients.node_id(client):032x}" for client in range(clients.count)], given)

    def _start_client(self, given: dict[str, Any]) -> NoReturn:
        raise CannotRunError(
            f"{self._command.target} is a client; give the server's command after `--`, as in: {_BOTH}"
        )
