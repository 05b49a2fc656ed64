"""Flower's apps with only the transport replaced. Every private Flower import is in this file."""

import threading
import uuid
from collections.abc import Iterable
from typing import Any, cast

from fltest._base.errors import PlannedFailureError
from fltest.frameworks.support import private_imports

with private_imports("Flower"):
    from flwr.app import Context, Error, Message, RecordDict
    from flwr.common.constant import ErrorCode
    from flwr.serverapp import Grid
    from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, no_object_id_recompute
    from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
    from flwr.supercore.run import Run
    from flwr.supercore.task_identity import TaskIdentity

RUN_ID = SERVER_NODE = 1
FIRST_CLIENT_NODE = 100


def run_in_process(server_app: Any, client_app: Any, num_clients: int, *, serialises: bool) -> None:
    """Run both apps in this process."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, RUN_ID, SERVER_NODE
    server_app(LocalGrid(client_app, num_clients, serialises=serialises), _context(SERVER_NODE, {}))


def _context(node: int, node_config: dict[str, Any]) -> Context:
    return Context(run_id=RUN_ID, node_id=node, node_config=node_config, state=RecordDict(), run_config={})


def _over_the_wire(message: Message) -> Message:
    with no_object_id_recompute():
        contents = {key: part.deflate() for key, part in get_all_nested_objects(message).items()}
        return cast(Message, inflate_object_from_contents(message.object_id, contents))


class LocalGrid(Grid):
    """A Grid that calls the ClientApp itself, and may serialise each message as on the wire."""

    def __init__(self, client_app: Any, num_clients: int, *, serialises: bool) -> None:
        self._client_app = client_app
        self._pass = _over_the_wire if serialises else lambda message: message
        self._run = Run.create_empty(RUN_ID)
        self._contexts = {
            node: _context(node, {"partition-id": index, "num-partitions": num_clients})
            for index, node in enumerate(range(FIRST_CLIENT_NODE, FIRST_CLIENT_NODE + num_clients))
        }
        self._replies: dict[str, Message] = {}
        self._one_at_a_time = threading.Lock()

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self._contexts)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        tickets = []
        for message in messages:
            tickets.append(uuid.uuid4().hex)
            with self._one_at_a_time:
                try:
                    reply = self._client_app(self._pass(message), self._contexts[message.metadata.dst_node_id])
                except PlannedFailureError as error:  # as a SuperNode answers for a ClientApp that raises
                    reply = Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message)
                self._replies[tickets[-1]] = self._pass(reply)
        return tickets

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(ticket) for ticket in message_ids]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))
