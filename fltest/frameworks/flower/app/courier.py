"""Taking one message to a node and its reply back, for the Grid and for the legacy API's proxies alike."""

import copy
import math
import threading
from typing import Any

from fltest._base.errors import FLTestError
from fltest.apps.errors import note_error
from fltest.federation.status import CellStatus
from fltest.frameworks.flower.app.clients import FlowerClients
from fltest.frameworks.flower.app.inbox import Inbox
from fltest.frameworks.flower.app.messages import Legacy, kind_of
from fltest.frameworks.flower.app.server import ServerListener


class NoFunctionError(Exception):
    """The ClientApp has no function for an evaluation, which Flower takes for one client's failure."""


class Courier:
    """Each message is copied, as the wire would. A client that raises ends the cell, where Flower would go on."""

    def __init__(self, clients: FlowerClients, listener: ServerListener, status: CellStatus, inbox: Inbox) -> None:
        self.clients, self.listener, self.status, self.inbox = clients, listener, status, inbox
        self._one_at_a_time = threading.Lock()

    def deliver(self, client: int, message: Any, limit: float | None, ticket: str | None = None) -> Any:
        """Return the client's reply, or None if it took more than `limit` seconds.

        Real nodes work side by side, so each call has the whole limit, although they are made one after another.
        A reply with a `ticket` has not reached the server until the listener is told so.
        """
        with self._one_at_a_time:
            try:
                return self.listener.exchange(client, message, lambda: self._call(client, message, limit), ticket)
            except NoFunctionError:
                raise
            except BaseException as error:  # the app's code; the legacy server would count it as one failure of many
                self.clients.tape.keep_crash()
                note_error(self.status, error, f"client {client}")
                raise

    def _call(self, client: int, message: Any, limit: float | None) -> Any:
        try:
            with self.status.training(client, self.status.open_round()):
                reply, seconds = self.clients.call(client, copy.deepcopy(message))
        except ValueError as error:
            if not str(error).replace("`", "").startswith("No evaluate function registered"):
                raise
            self.clients.tape.end(None, is_own=False)
            self.status.add_warning("the server asks for an evaluation, and the ClientApp has no function for it")
            raise NoFunctionError(str(error)) from None
        if not isinstance(reply, type(message)):
            raise FLTestError(f"its {kind_of(message)} function must return a Message, not {type(reply).__name__}")
        if not isinstance(reply, Legacy) and reply.has_error():
            self.status.add_warning(f"a client replied with an error: {reply.error.reason}")
        if seconds > (math.inf if limit is None else limit):
            self.status.add_warning(
                f"client {client} took longer than the timeout or TTL of {limit:g} s, so its reply was lost"
            )
            return None
        return copy.deepcopy(reply)
