"""Reading NVFlare's tasks and results, and the file in which a site records one call."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from nvflare.apis.dxo import DataKind, from_shareable
from nvflare.apis.fl_constant import FLMetaKey

from fltest._base.arrays import Weights, digest, is_close, to_numpy
from fltest._base.files import write_atomically
from fltest.checks._replay import Answer, numbers_in
from fltest.trace.format import MODEL, Claim

SLOW_IMPORTS = (
    *("torch._dynamo", "torchvision", "transformers", "sklearn", "pandas", "nvflare.client.tracking", "datasets"),
    *("torch.utils.tensorboard", "tensorflow", "keras", "jax", "flax", "optax", "lightning", "pytorch_lightning"),
    *("opacus", "peft", "monai", "sklearn.cluster", "sklearn.linear_model", "sklearn.metrics"),
)
READ_AT_IMPORT = ("TF_", "KERAS_", "JAX_", "XLA_", "HF_")  # how the variables begin with which a script sets those up
NOT_TRAINING = ("validate", "submit_model")


@dataclass
class Script:
    """How a site runs its training script. `meta` is what its Client API is told."""

    path: str
    folder: str
    arguments: str
    meta: dict[str, Any]
    slow_imports: list[str]
    variables: dict[str, str]


@dataclass
class SiteCall:
    """`task` is pickled, and `answer` is from before the site's filters."""

    site: str
    turn: int  # counts the site's own calls for training, from 1
    records: dict[str, Weights]  # the arrays in the task's meta, such as SCAFFOLD's control
    received: Weights
    answer: Answer
    task: bytes
    round_header: Any
    script: Script | None
    files: int  # the mark of the job's files before the call
    claim: Claim | None = None  # of its filters
    filters: list[bytes] = field(default_factory=list)  # each pickled as the call found it
    claiming: int = 0  # how many of them reach up to the last that has a claim
    result: bytes = b""  # pickled, if they have one
    folder: str = ""  # of the site's own code

    def save(self, scratch: Path) -> None:
        """Leave it for the server's recorder, and for the probes if it is one of the first."""
        write_atomically(call_file(scratch, self.site), content := pickle.dumps(self))
        if self.task:
            write_atomically(kept_calls(scratch) / f"{self.turn}_{self.site}", content)

    def keep_as_failing(self, kept: Path, file: Path) -> None:
        """Store it for `fltest replay`, after the site's earlier calls if the folder `kept` has them all."""
        earlier = [kept / f"{turn}_{self.site}" for turn in range(1, self.turn)]
        calls = [pickle.loads(one.read_bytes()) for one in earlier] if all(map(Path.exists, earlier)) else []
        if self.script and not Path(self.script.path).is_absolute() and not file.exists():  # the first site's stays
            write_atomically(file, pickle.dumps([*calls, self]))


def is_of_next_round(call: SiteCall, earlier: Sequence[SiteCall]) -> bool:
    """Whether a call cannot be of the same round as those. In a ring, each visit is a round."""
    if call.round_header != earlier[0].round_header or any(one.site == call.site for one in earlier):
        return True
    if digest(call.received) == digest(earlier[0].received):
        return False
    return call.round_header is None or is_close(call.received, earlier[-1].answer.arrays)


def call_file(scratch: Path, site: str) -> Path:
    """Of the site's last call, until the server has read it."""
    return scratch / "calls" / f"{site}.last"


def kept_calls(scratch: Path) -> Path:
    """Return the folder of the calls that can be made again."""
    return scratch / "calls" / "kept"


def turns_file(scratch: Path, site: str) -> Path:
    """Return the file that says how often a site has answered its most frequent task."""
    return scratch / "calls" / f"{site}.turns"


def arrays_in(params: Any) -> Weights:
    """Copies, since NVFlare adds updates in place."""
    found = {}
    for name, value in params.items() if hasattr(params, "items") else ():
        with suppress(ValueError, TypeError):  # a list of arrays of several shapes
            found[str(name)] = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else to_numpy(value)[0]
    return {name: array.copy() for name, array in found.items() if array.dtype.kind in "biuf"}


def dxo_in(shareable: Any) -> Any:
    """None for a task or a result without one."""
    try:
        return from_shareable(shareable)
    except (ValueError, TypeError, AttributeError):
        return None


def model_in(shareable: Any) -> Weights:
    """Its weights or their differences, as they are."""
    dxo = dxo_in(shareable)
    return arrays_in(dxo.data) if dxo and dxo.data_kind in (DataKind.WEIGHTS, DataKind.WEIGHT_DIFF) else {}


def records_in(shareable: Any) -> dict[str, Weights]:
    """Return the tables of arrays in a task's or a result's meta."""
    meta = dxo.meta if (dxo := dxo_in(shareable)) else {}
    tables = {str(name): arrays_in(value) for name, value in meta.items() if isinstance(value, dict)}
    return {
        name: arrays for name, arrays in tables.items() if name != MODEL and any(one.ndim for one in arrays.values())
    }


def whole_model(update: Weights, received: Weights) -> Weights:
    """The model that a difference stands for."""
    fits = {name for name, array in update.items() if name in received and received[name].shape == array.shape}
    return {name: received[name] + array if name in fits else array for name, array in update.items()}


def answer_in(result: Any, received: Weights) -> Answer:
    """A site's result."""
    dxo, arrays = dxo_in(result), model_in(result)
    meta = dxo.meta if dxo else {}
    is_update = bool(dxo) and dxo.data_kind == DataKind.WEIGHT_DIFF
    metrics = dxo.data if dxo and dxo.data_kind == DataKind.METRICS else meta.get(FLMetaKey.INITIAL_METRICS)
    return Answer(
        arrays=whole_model(arrays, received) if is_update else arrays,
        others=records_in(result) | {name: {"0": one} for name, one in arrays_in(meta).items() if one.size > 32},
        weight=numbers_in(meta).get(FLMetaKey.NUM_STEPS_CURRENT_ROUND),
        metrics=numbers_in(metrics if isinstance(metrics, dict) else {"metric": metrics}),
        was_update=is_update,
    )
