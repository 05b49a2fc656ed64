"""The context of a synthetic federation, which runs in one process and writes no file."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from fltest._base import usercode
from fltest._base.arrays import Weights, copied
from fltest._base.errors import FLTestError
from fltest._base.rounds import Delivery, Reply, Round
from fltest.config.spec import RunSpec, code_references
from fltest.federation.context import Context
from fltest.tasks.synthetic import Scenario, SyntheticTask
from fltest.trace.format import ReplyEntry


class MemoryContext(Context):
    """Gathers the trace in `rounds`, the adapter's `warnings` and the first `error`."""

    def __init__(self, spec: RunSpec, scratch: Path, scenario: Scenario) -> None:
        sizes = {"num_clients": scenario.num_clients, "num_rounds": len(scenario.rounds)}
        super().__init__(spec.model_copy(update={"strategy": scenario.strategy, **sizes}), scratch)
        self.serialises = scenario.is_serialised
        self.rounds: list[Round] = []
        self.warnings: list[str] = []
        self.error: str | None = None
        self._scenario, self._task = scenario, SyntheticTask(scenario)
        self._calls: list[tuple[Delivery, Reply]] = []
        self._kept: dict[object, Weights] = {}

    @property
    def task(self) -> SyntheticTask:
        return self._task

    def reply_order(self) -> list[int]:
        arrivals = [update.client for update in self._scenario.rounds[len(self.rounds) % self.spec.num_rounds]]
        return [arrivals.index(client) for client in range(len(arrivals))]

    def open_round(self) -> int:
        return len(self.rounds) + 1

    @contextmanager
    def recording_errors(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            files = [usercode.locate(name, self.spec.base_dir) for name in code_references(self.spec)]
            self.add_error(usercode.describe(error, files))
            raise

    def training(self, client: int, round: int) -> AbstractContextManager[None]:
        return nullcontext()

    def kept_by(self, client: int) -> Weights:
        return self._kept.get(client, {})

    def add_reply(self, entry: ReplyEntry, received: Weights, sent: Weights, kept: Weights) -> None:
        # Copies, since a framework may work in place on what it is handed.
        delivery = Delivery(client=entry.client, node=str(entry.node), told=entry.told, received=copied(received).copy)
        self._calls.append((delivery, Reply(entry.client, copied(sent), entry.weight)))
        self._kept[entry.client] = kept

    def close_round(self, model: Weights) -> None:
        if len(self.rounds) == self.spec.num_rounds:
            raise FLTestError(f"training went on after the last of {self.spec.num_rounds} rounds")
        self.rounds.append(self.round_so_far(model))
        self._calls = []

    def round_so_far(self, result: Weights) -> Round:
        """The open round, with the replies that it has had."""
        calls = sorted(self._calls, key=lambda call: call[1].client)
        return Round(
            number=self.open_round(),
            model=self.rounds[-1].result if self.rounds else self._task.initial,
            layout=self._task.layout,
            drawn=range(self.spec.num_clients),
            deliveries=[delivery for delivery, _ in calls],
            replies=[reply for _, reply in calls],
            result=result,
        )

    def add_warning(self, message: str) -> None:
        self.warnings.append(message)

    def add_error(self, message: str) -> None:
        self.error = self.error or message
