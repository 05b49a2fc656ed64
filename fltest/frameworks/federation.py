"""The seam between an adapter and everything that all backends share."""

import functools
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fltest._base import usercode
from fltest._base.arrays import Examples, Weights, conform, copied
from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_rng
from fltest.attacks import GradientInversion
from fltest.audit.attendance import check_participation
from fltest.audit.auditor import Auditor
from fltest.audit.evidence import Evidence, Receipt
from fltest.config.job import Job
from fltest.config.spec import RunSpec, code_references
from fltest.records.cells import ARRAYS_FOLDER, KEPT_FOLDER, RECONSTRUCTION_FILE, SPEC_FILE
from fltest.tasks.data import Data
from fltest.tasks.evaluation import evaluate
from fltest.tasks.hooks import apply_to_examples, apply_to_update, hooks_for
from fltest.tasks.inversion import invert
from fltest.tasks.learner import Learner, TrainingSettings


class Federation:
    """What an adapter gets: the spec, the initial weights, the clients, and a callback for each new model."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self._job = Job.model_validate_json((scratch / SPEC_FILE).read_bytes())
        self.spec: RunSpec = self._job.spec
        self._evidence = Evidence(scratch)
        self._lock = threading.RLock()  # a process has one model, and some servers call from several threads
        self._rounds_done = 0
        self._carried: dict[str, float] = {}

    def initial_weights(self) -> Weights:
        return copied(self._learner.initial)

    def settings(self) -> dict[str, Any]:
        """What the adapter has the framework deliver to each client."""
        spec = self.spec
        return {"lr": spec.client_lr, "epochs": spec.client_epochs, "batch_size": spec.client_batch_size}

    def client(self, index: int, node: object = None) -> "Client":
        """The client that trains on shard `index`. `node` is the framework's own name for it."""
        return Client(self, index, str(index if node is None else node))

    def on_round(self, weights: Mapping[str, Any]) -> None:
        """Call with each round's new global model, before the next round starts."""
        number = self._rounds_done = self._rounds_done + 1
        with self._lock, self._recording_errors(f"round {number}"):
            model, receipts = copied(weights), self._evidence.receipts()
            self._audit(number, receipts, model)
            self._evidence.clear_receipts()
            for receipt in receipts:
                self._carried |= receipt.metrics
            metrics = evaluate(model, number, self.spec, self._learner, self._data)
            self._evidence.add_round(number, {**metrics, **self._carried})

    def _audit(self, number: int, receipts: list[Receipt], model: Weights) -> None:
        absence = check_participation(number, receipts, self.spec.num_clients)
        if self._job.audit:
            start, audit = time.perf_counter(), self._auditor.audit
            if absence:
                audit.finding = audit.finding or absence
            else:
                self._auditor.check(number, receipts, model)
            audit.seconds += time.perf_counter() - start + sum(receipt.seconds for receipt in receipts)
            self._evidence.save_audit(audit)
        if absence:
            raise FLTestError(absence.message)

    @cached_property
    def _data(self) -> Data:
        return Data(Path(self._job.data_dir), self.spec)

    @cached_property
    def _learner(self) -> Learner:
        return Learner(self.spec, self._data.input_shape)

    @property
    def _spec_settings(self) -> TrainingSettings:
        return TrainingSettings(**self.settings(), proximal_mu=self.spec.strategy.params.get("mu", 0.0))

    @cached_property
    def _auditor(self) -> Auditor:
        return Auditor(
            self.spec.strategy.formula(),
            self._learner.initial,
            self._learner.trainable,
            {**asdict(self._spec_settings), "device": self.spec.device},
            self.scratch / KEPT_FOLDER / ARRAYS_FOLDER,
        )

    @contextmanager
    def _recording_errors(self, where: str = "") -> Iterator[None]:
        """Frameworks log an exception and carry on, so it is passed to the cell outside them."""
        try:
            yield
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            files = [usercode.locate(name, self.spec.base_dir) for name in code_references(self.spec)]
            self._evidence.add_error((f"{where}: " if where else "") + usercode.describe(error, files))
            raise


@functools.cache
def open_federation(scratch: str) -> Federation:
    """A simulator's other processes find the cell by its scratch folder."""
    return Federation(Path(scratch))


@dataclass(frozen=True)
class Client:
    _federation: Federation
    _index: int
    _node: str

    def fit(
        self, weights: Mapping[str, Any], round: int, settings: Mapping[str, Any] | None = None
    ) -> tuple[Weights, int]:
        """Train for one round, counted from 1. Returns the model to send and the number of examples.

        `settings` are as the framework delivered them, `proximal_mu` included; the default is the spec's.
        """
        shared, spec, index = self._federation, self._federation.spec, self._index
        place = f"client {index} failed in round {round}"
        with shared._lock, shared._recording_errors(place), shared._evidence.training(index, round):
            learner = shared._learner
            told = shared._spec_settings if settings is None else TrainingSettings(**settings)
            received = {name: np.asarray(array) for name, array in weights.items()}
            learner.load(received)
            start = conform(received, learner.initial)
            hooks = hooks_for(spec, index, round)
            examples = apply_to_examples(hooks, shared._data.shard(index))
            steps = learner.train(examples, told, derive_rng(spec.seed, "training", index, round))
            sent = apply_to_update(hooks, learner.weights(), start)
            receipt = Receipt(
                node=self._node,
                client=index,
                round=round,
                settings={**asdict(told), "device": learner.parameters[0].device.type},
                num_examples=len(examples.y),
                metrics=self._invert_gradient(round, examples, start, sent, told.lr * steps),
            )
            shared._evidence.hand_in(receipt, *((received, sent) if shared._job.audit else (None, None)))
        return sent, receipt.num_examples

    def _invert_gradient(
        self, round: int, examples: Examples, start: Weights, sent: Weights, summed_lr: float
    ) -> dict[str, float]:
        shared = self._federation
        attacks = (entry.built_in() for entry in shared.spec.attacks)
        attack = next((attack for attack in attacks if isinstance(attack, GradientInversion)), None)
        if attack is None or (attack.target_client, attack.target_round) != (self._index, round):
            return {}
        step = {name: (start[name] - sent[name]) / summed_lr for name in shared._learner.trainable}
        rng = derive_rng(shared.spec.seed, "dlg", self._index, round)
        picture = shared.scratch / KEPT_FOLDER / RECONSTRUCTION_FILE
        return invert(attack, shared._learner, examples, start, step, rng, picture)
