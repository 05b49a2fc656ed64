"""The context of a synthetic federation, which runs in one process and writes no file."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fltest._base import usercode
from fltest._base.arrays import Weights, copied
from fltest._base.errors import FLTestError
from fltest._base.rounds import Delivery, Evaluation, Reply, Round
from fltest.config.knobs import DEFAULTS
from fltest.config.spec import RunSpec, code_references
from fltest.federation.context import Context
from fltest.tasks.synthetic import Scenario, SyntheticTask
from fltest.trace.format import EvaluationEntry, ReplyEntry, RoundEntry

# The scenario alone says who trains, who fails and what travels.
_PLAIN = {name: DEFAULTS[name] for name in ("sampler", "failure_rate", "local_tensors", "metrics", "defenses")}


class MemoryContext(Context):
    """Gathers the trace in `rounds`, the adapter's `warnings` and the first `error`."""

    def __init__(self, spec: RunSpec, scratch: Path, scenario: Scenario) -> None:
        sizes = {"num_clients": scenario.num_clients, "num_rounds": len(scenario.rounds)}
        failures = [update.failure for updates in scenario.rounds for update in updates if update.failure]
        knobs = {
            **_PLAIN,
            **sizes,
            **scenario.knobs,
            "strategy": scenario.strategy,
            "clients_per_round": scenario.num_clients,
        }
        knobs |= {"failure_rate": 1.0, "failure_kind": max(failures)} if failures else {}
        super().__init__(spec.model_copy(update=knobs), scratch)
        self.serialises = scenario.is_serialised
        self.rounds: list[Round] = []
        self.warnings: list[str] = []
        self.error: str | None = None
        self.scenario, self._task = scenario, SyntheticTask(scenario)
        self._calls: list[tuple[Delivery, Reply]] = []
        self._evaluations: list[Evaluation] = []
        self._noted = RoundEntry()
        self._kept: dict[int, Weights] = {}

    @property
    def task(self) -> SyntheticTask:
        return self._task

    def schedule(self) -> list[int]:
        return list(dict.fromkeys([*self.scenario.arrivals(self.open_round()), *range(self.spec.num_clients)]))

    def reply_order(self) -> list[int]:
        return np.argsort(self.schedule()).tolist()

    def failure_of(self, client: int, round: int) -> str | None:
        return self.scenario.update(client, round).failure

    def noted(self) -> RoundEntry:
        return self._noted

    def note(self, **fields: Any) -> None:
        self._noted = self._noted.model_copy(update=fields)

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

    def keep(self, client: int, kept: Weights) -> None:
        self._kept[client] = kept

    def add_reply(self, entry: ReplyEntry, received: Weights, reply: Reply) -> None:
        # Copies, since a framework may work in place on what it is handed.
        delivery = Delivery(
            client=entry.client,
            node=str(entry.node),
            told=entry.told,
            received=copied(received).copy,
            state=entry.state,
        )
        self._calls.append((delivery, replace(reply, arrays=copied(reply.arrays))))

    def add_seen(self, client: int, seen: Weights) -> None:
        self._calls = [
            (one, replace(reply, seen=copied(seen)) if one.client == client else reply) for one, reply in self._calls
        ]

    def add_evaluation(self, entry: EvaluationEntry) -> None:
        self._evaluations.append(entry.evaluation())

    def close_round(self, model: Weights) -> None:
        if len(self.rounds) == self.spec.num_rounds:
            raise FLTestError(f"training went on after the last of {self.spec.num_rounds} rounds")
        self.rounds.append(self.round_so_far(model))
        self._calls, self._evaluations, self._noted = [], [], RoundEntry()

    def round_so_far(self, result: Weights) -> Round:
        """The open round, with the replies that it has had."""
        calls = sorted(self._calls, key=lambda call: call[1].client)
        return Round(
            number=self.open_round(),
            model=self.rounds[-1].result if self.rounds else self.shared.initial,
            layout=self.shared.layout,
            drawn=range(self.spec.num_clients) if self._noted.drawn is None else self._noted.drawn,
            deliveries=[delivery for delivery, _ in calls],
            replies=[reply for _, reply in calls],
            result=result,
            population=self.spec.num_clients,
            sampled=self._noted.sampled,
            evaluations=self._evaluations,
            reported=self._noted.reported,
        )

    def add_warning(self, message: str) -> None:
        self.warnings.append(message)

    def add_error(self, message: str) -> None:
        self.error = self.error or message
