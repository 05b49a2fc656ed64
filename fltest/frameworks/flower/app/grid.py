"""A Grid that calls the app's clients itself, and shows each exchange to a listener."""

import copy
import threading
import uuid
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from flwr.common import Error, Message
from flwr.server import Grid

from fltest._base.errors import FLTestError
from fltest.apps.errors import note_error
from fltest.federation.status import CellStatus
from fltest.frameworks.flower.app.clients import FIRST_NODE, RUN_ID, FlowerClients
from fltest.frameworks.flower.app.messages import kind_of
from fltest.frameworks.flower.app.server import ServerListener

CLIENT_EXCEPTION = 2  # Flower's error code


class RecordingGrid(Grid):
    """Each message is copied, as the wire would. A client that raises ends the cell, where Flower would go on."""

    def __init__(self, clients: FlowerClients, listener: ServerListener, status: CellStatus) -> None:
        self._clients, self._listener, self._status = clients, listener, status
        self._replies: dict[str, Any] = {}
        self._one_at_a_time = threading.Lock()
        self._run: Any = SimpleNamespace(run_id=RUN_ID, override_config={})

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(self, content: Any, message_type: str, dst_node_id: int, group_id: str, ttl: Any = None) -> Any:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(range(FIRST_NODE, FIRST_NODE + self._clients.nodes))

    def push_messages(self, messages: Iterable[Any]) -> list[str]:
        tickets = []
        for message in list(messages):
            tickets.append(uuid.uuid4().hex)
            with self._one_at_a_time:
                self._replies[tickets[-1]] = self._exchange(copy.deepcopy(message), tickets[-1])
        return tickets

    def pull_messages(self, message_ids: Iterable[str]) -> list[Any]:
        replies = [self._replies.pop(ticket) for ticket in message_ids if ticket in self._replies]
        return self._listener.in_arrival_order(replies, lambda reply: reply.metadata.src_node_id)

    def send_and_receive(self, messages: Iterable[Any], *, timeout: float | None = None) -> list[Any]:
        return self.pull_messages(self.push_messages(messages))

    def _exchange(self, message: Any, ticket: str) -> Any:
        client = message.metadata.dst_node_id - FIRST_NODE
        vars(message.metadata)["_message_id"] = ticket  # as the SuperLink does, so that replies can be matched
        try:
            if not 0 <= client < self._clients.nodes:
                raise FLTestError(
                    f"the server sent a message to node {message.metadata.dst_node_id}, which does not exist"
                )
            return self._listener.exchange(client, message, self._call)
        except BaseException as error:  # the app's code; the legacy server would count it as one failure of many
            note_error(self._status, error, f"client {client}")
            raise

    def _call(self, client: int, round: int, message: Any) -> Any:
        try:
            with self._status.training(client, round):
                reply = self._clients.call(client, round, message)
        except ValueError as error:
            if not str(error).startswith("No evaluate function registered"):
                raise
            self._status.add_warning("the server asks for an evaluation, and the ClientApp has no function for it")
            return Message(Error(CLIENT_EXCEPTION, str(error)), reply_to=message)
        if not isinstance(reply, Message):
            raise FLTestError(f"its {kind_of(message)} function must return a Message, not {type(reply).__name__}")
        if reply.has_error():
            self._status.add_warning(f"a client replied with an error: {reply.error.reason}")
        return copy.deepcopy(reply)
