"""What a cell's processes tell each other through files, where no framework can alter it."""

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from fltest._base.arrays import Weights
from fltest._base.files import write_atomically
from fltest.records.cells import Metrics
from fltest.records.findings import Audit


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """A client's own account of one call."""

    node: str  # who the framework said was called
    client: int  # the shard that it trained on
    round: int
    settings: dict[str, float | str]
    num_examples: int
    metrics: dict[str, float]
    arrays: str = ""
    seconds: float = 0.0  # spent on writing the arrays


def pack(weights: Weights) -> Weights:
    return {name: np.asarray(array, order="C") for name, array in weights.items()}


class Evidence:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._receipts = folder / "receipts"
        self._receipts.mkdir(exist_ok=True)

    @contextmanager
    def training(self, client: int, round: int) -> Iterator[None]:
        """Marks a client as busy, so that one that dies or hangs can be named."""
        marker = self._receipts / f"{os.getpid()}_{client}_{round}.busy"
        marker.touch()
        try:
            yield
        finally:
            marker.unlink()

    def busy_clients(self) -> list[tuple[int, ...]]:
        """(process id, client, round) of each."""
        return sorted(tuple(map(int, marker.stem.split("_"))) for marker in self._receipts.glob("*.busy"))

    def hand_in(self, receipt: Receipt, received: Weights | None, sent: Weights | None) -> None:
        stem = self._receipts / uuid.uuid4().hex
        fields = asdict(receipt)
        if received is not None and sent is not None:
            start = time.perf_counter()
            for side, weights in (("received", received), ("sent", sent)):
                stem.with_suffix(f".{side}").write_bytes(save(pack(weights)))
            fields |= {"arrays": str(stem), "seconds": time.perf_counter() - start}
        write_atomically(stem.with_suffix(".json"), json.dumps(fields))

    def receipts(self) -> list[Receipt]:
        found = [Receipt(**json.loads(file.read_bytes())) for file in self._receipts.glob("*.json")]
        return sorted(found, key=lambda receipt: (receipt.client, receipt.node))

    @staticmethod
    def arrays(receipt: Receipt, side: str) -> Weights:
        return load_file(f"{receipt.arrays}.{side}")

    def clear_receipts(self) -> None:
        for file in self._receipts.iterdir():
            if file.suffix in (".json", ".received", ".sent"):
                file.unlink()

    def add_round(self, round: int, metrics: Metrics) -> None:
        write_atomically(self._folder / "rounds" / f"{round}.json", json.dumps(metrics))

    def history(self) -> dict[int, Metrics]:
        rounds = {int(file.stem): json.loads(file.read_bytes()) for file in self._folder.glob("rounds/*.json")}
        return dict(sorted(rounds.items()))

    def save_audit(self, audit: Audit) -> None:
        write_atomically(self._folder / "audit.json", audit.model_dump_json())

    def audit(self) -> Audit:
        file = self._folder / "audit.json"
        return Audit.model_validate_json(file.read_bytes()) if file.exists() else Audit()

    def add_error(self, message: str) -> None:
        """The first error is the cause, and stays. A link is made whole or not at all."""
        draft = self._folder / f"{uuid.uuid4().hex}.error"
        draft.write_text(message, "utf-8", "replace")
        with suppress(FileExistsError):
            (self._folder / "error").hardlink_to(draft)

    def error(self) -> str | None:
        file = self._folder / "error"
        return file.read_text("utf-8") if file.exists() else None
