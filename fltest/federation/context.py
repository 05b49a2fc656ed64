"""What stands behind a Federation: its task, and wherever its rounds are recorded."""

import threading
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fltest._base.arrays import Weights
from fltest._base.seeds import derive_rng
from fltest.config.spec import RunSpec
from fltest.tasks.task import Task
from fltest.trace.format import TRACE_VERSION, Header, ReplyEntry


def shuffled_places(spec: RunSpec, round: int) -> list[int]:
    """Turned by one each round, so that no client keeps its place: code that relies on places must fail."""
    return ((derive_rng(spec.seed, "reply order").permutation(spec.num_clients) + round) % spec.num_clients).tolist()


class Context(ABC):
    """A cell's lies in files, which a simulator's processes share. A synthetic federation's lies in memory."""

    def __init__(self, spec: RunSpec, scratch: Path) -> None:
        self.spec, self.scratch = spec, scratch
        self.shuffles_replies = spec.implementation is not None
        self.serialises = True  # an in-process transport does, as on the wire
        self.lock = threading.RLock()  # a process has one model, and some servers call from several threads

    @property
    @abstractmethod
    def task(self) -> Task:
        """What the clients do."""

    def settings(self) -> dict[str, Any]:
        """The task's training settings."""
        spec = self.spec
        return {"lr": spec.client_lr, "epochs": spec.client_epochs, "batch_size": spec.client_batch_size}

    def header(self) -> Header:
        """What the spec asks of every round."""
        spec, layout = self.spec, self.task.layout
        return Header(
            format_version=TRACE_VERSION,
            dtypes=dict(layout.dtypes),
            trainable=list(layout.trainable),
            clients=list(range(spec.num_clients)),
            rounds=spec.num_rounds,
            settings={**self.settings(), "device": spec.device},
            settings_may_change=spec.implementation is not None,
        )

    def reply_order(self) -> list[int] | None:
        """Each client's place among this round's replies, or None to leave them as they arrive."""
        if self.shuffles_replies:
            return shuffled_places(self.spec, self.open_round())
        return list(range(self.spec.num_clients)) if self.spec.reply_order == "client" else None

    @abstractmethod
    def open_round(self) -> int:
        """The round that is under way, whatever a framework tells its clients."""

    @abstractmethod
    def recording_errors(self, where: str = "") -> AbstractContextManager[None]:
        """Goes around a user's code. Frameworks log an exception and carry on, so it is passed on outside them."""

    @abstractmethod
    def training(self, client: int, round: int) -> AbstractContextManager[None]:
        """Goes around a client's turn."""

    @abstractmethod
    def kept_by(self, client: int) -> Weights:
        """What the client kept from its last round."""

    @abstractmethod
    def add_reply(self, entry: ReplyEntry, received: Weights, sent: Weights, kept: Weights) -> None:
        """Record one call of a client."""

    @abstractmethod
    def close_round(self, model: Weights) -> None:
        """End the open round with this global model."""

    @abstractmethod
    def add_warning(self, message: str) -> None:
        """Tell the user of something that an adapter had to do for its framework."""

    @abstractmethod
    def add_error(self, message: str) -> None:
        """Note why the framework stopped. The first error stays."""
