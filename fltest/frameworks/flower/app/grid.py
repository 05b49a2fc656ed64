"""A Grid that calls the app's clients itself. Before Flower 1.17 its name is Driver."""

import sys
import threading
import uuid
from collections.abc import Iterable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import flwr

from fltest._base.errors import CannotRunError, FLTestError
from fltest.frameworks.flower.app.contexts import RUN_ID, SERVER_NODE, make_context, new_state
from fltest.frameworks.flower.app.courier import Courier, NoFunctionError
from fltest.frameworks.flower.app.releases import found, made
from fltest.frameworks.flower.app.sequels import Sequels

CLIENT_EXCEPTION, MESSAGE_UNAVAILABLE = 2, 3  # Flower's error codes
DEFAULT_TTL = 43200.0
_IS_NEW = found("flwr.server:Grid") is not None
_Base: Any = found("flwr.server:Grid", "flwr.server:Driver") or object


def require_grid(what: str, oldest: tuple[int, int]) -> None:
    """Raise an error if this release of Flower is too old to run a ServerApp on another Grid than its own."""
    if tuple(map(int, flwr.__version__.split(".")[:2])) < oldest:
        raise CannotRunError(
            f"FLTest runs {what} on flwr {oldest[0]}.{oldest[1]} or later, and {sys.prefix} has flwr {flwr.__version__}"
        )


class RecordingGrid(_Base):
    """Node ids are large and random, and a reply that takes longer than its timeout or its TTL is lost."""

    def __init__(self, courier: Courier) -> None:
        self._courier, self._clients, self._sequels = courier, courier.clients, Sequels(courier.clients)
        self._thread = threading.current_thread()
        self._run: Any = SimpleNamespace(run_id=RUN_ID, override_config={})
        self.run_id = RUN_ID

    def serve(self, server_app: Any) -> None:
        """Run a ServerApp on this Grid."""
        with self._sequels.to_the_end():
            server_app(self, make_context(SERVER_NODE, {}, dict(self._clients.run_config), new_state()))

    def set_run(self, run: Any) -> None:
        self._run = run

    init_run = set_run  # its name in Flower 1.13

    @property
    def run(self) -> Any:
        return self._run

    def create_message(self, content: Any, message_type: str, dst_node_id: int, group_id: str, ttl: Any = None) -> Any:
        if _IS_NEW:
            return found("flwr.common:Message")(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)
        route = {"src_node_id": SERVER_NODE, "dst_node_id": dst_node_id, "message_id": "", "reply_to_message": ""}
        facts = {"run_id": RUN_ID, "group_id": group_id, "ttl": ttl or DEFAULT_TTL, "message_type": message_type}
        metadata = made(found("flwr.common:Metadata"), **route, **facts)
        return found("flwr.common:Message")(metadata=metadata, content=content)

    def get_node_ids(self) -> list[int]:
        if threading.current_thread() is self._thread:  # the legacy server also asks from a thread, all the time
            self._courier.listener.waiting.note_poll()
        return sorted(map(self._clients.node_id, range(self._clients.count)))

    def push_messages(self, messages: Iterable[Any]) -> list[str]:
        with self._courier.listener.sending_together():
            sent = self._send(list(messages), None, is_awaited=False)
        for ticket, (client, reply) in sent.items():
            self._courier.inbox.put(ticket, client, reply)
        return list(sent)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Any]:
        arrived = self._courier.inbox.take(message_ids)
        self._courier.listener.note_arrivals(arrived)
        self._courier.listener.note_handover()
        return list(arrived.values())

    def send_and_receive(self, messages: Iterable[Any], *, timeout: float | None = None) -> list[Any]:
        is_main = threading.current_thread() is self._thread  # the legacy server sends each from a thread
        with self._courier.listener.sending_together() if is_main else nullcontext():
            replies = [reply for _, reply in self._send(list(messages), timeout, is_awaited=True).values() if reply]
        replies = self._courier.listener.in_arrival_order(replies, lambda reply: reply.metadata.src_node_id)
        self._courier.listener.note_handover()
        return self._sequels.try_orders(replies) if is_main else replies

    def _send(self, messages: list[Any], timeout: float | None, *, is_awaited: bool) -> dict[str, tuple[int, Any]]:
        """Call the clients, and return each with its reply, by the message's ticket."""
        self._sequels.note_next(messages)
        clients, sent = {self._clients.node_id(client): client for client in range(self._clients.count)}, {}
        for message in messages:
            if (client := clients.get(message.metadata.dst_node_id)) is None:
                raise FLTestError(
                    f"the server sent a message to node {message.metadata.dst_node_id}, which does not exist; "
                    "node ids are random, so take them from get_node_ids()"
                )
            ticket = uuid.uuid4().hex
            vars(message.metadata)["_message_id"] = ticket  # as the SuperLink does, so that replies can be matched
            if hasattr(message.metadata, "partition_id"):  # up to Flower 1.9
                message.metadata.partition_id = client
            sent[ticket] = client, self._reply_to(client, message, timeout, None if is_awaited else ticket)
        return sent

    def _reply_to(self, client: int, message: Any, timeout: float | None, ticket: str | None) -> Any:
        is_timed = timeout is not None and timeout < message.metadata.ttl
        try:
            reply = self._courier.deliver(client, message, timeout if is_timed else message.metadata.ttl, ticket)
        except NoFunctionError as error:
            return _error_reply(message, CLIENT_EXCEPTION, str(error))
        return reply if reply or is_timed else _error_reply(message, MESSAGE_UNAVAILABLE, "the message has expired")


def _error_reply(message: Any, code: int, reason: str) -> Any:
    error = found("flwr.common:Error")(code, reason)
    return type(message)(error, reply_to=message) if _IS_NEW else message.create_error_reply(error)
