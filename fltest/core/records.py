"""What a cell is given and what it leaves behind, in format version 1."""

from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from fltest._base.errors import FLTestError
from fltest.core.spec import RunSpec

FORMAT_VERSION = 1
SPEC_FILE = "spec.json"
METRICS_FILE = "metrics.json"
FAILURE_FILE = "failure.json"
LOG_FILE = "cell.log"
KEPT_FOLDER = "kept"  # in the scratch folder; what is in it ends up beside the record
ARRAYS_FOLDER = "failing_round"
RECONSTRUCTION_FILE = "reconstruction.png"

# A value that is not finite is stored as null, since JSON has no NaN.
Metrics = dict[str, float | str | None]
Stage = Literal["participation", "delivery", "aggregation", "health"]


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Job(Record):
    """A cell's `spec.json`: all that it needs, so that it never reads the config."""

    format_version: int = FORMAT_VERSION
    spec: RunSpec
    data_dir: str
    audit: bool
    repeat: bool = False


class Finding(Record):
    round: int
    stage: Stage
    cause: str  # a short stable name, for grouping and shrinking
    message: str
    tensor: str | None = None
    error: float | None = None
    bound: float | None = None
    expected_weights: list[float] | None = None
    found_weights: list[float] | None = None


class Audit(Record):
    finding: Finding | None = None  # the first one
    warnings: list[str] = []
    error_over_bound: dict[int, float | None] = {}  # by round; above 1 fails
    seconds: float = 0.0


class CellRecord(Record):
    """A cell's `metrics.json`, or its `failure.json`."""

    format_version: int = FORMAT_VERSION
    run_id: str
    framework: str
    status: Literal["success", "failed"]
    error: str | None = None
    duration_seconds: float
    params: dict[str, Any]
    versions: dict[str, str] = {}
    hash_seed: str | None = None
    final: Metrics
    history: dict[int, Metrics]
    audit: Audit | None = None

    @model_validator(mode="after")
    def _success_has_every_round(self) -> Self:
        if self.status == "success":
            rounds = self.params.get("num_rounds")
            if not isinstance(rounds, int) or list(self.history) != list(range(1, rounds + 1)):
                raise ValueError("a successful run lacks a round")
            if not all("weights_digest" in metrics for metrics in (self.final, *self.history.values())):
                raise ValueError("a round lacks its metrics")
        return self


class _Versioned(Record):
    format_version: int


Stored = TypeVar("Stored", bound=Record)


def read_stored(model: type[Stored], path: str | Path) -> Stored:
    content = Path(path).read_bytes()
    try:
        if _Versioned.model_validate_json(content).format_version > FORMAT_VERSION:
            raise FLTestError(f"{path} was written by a later FLTest; upgrade to read it")
        return model.model_validate_json(content)
    except ValidationError as error:
        raise FLTestError(f"{path} is damaged: {error.errors()[0]['msg']}") from None


def read_cell(path: str | Path) -> CellRecord:
    """Open a stored `metrics.json` or `failure.json`."""
    return read_stored(CellRecord, path)
