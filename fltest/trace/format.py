"""The files of a trace."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from fltest._base.rounds import ClientId, Evaluation, ReplyStatus, TrainingGap

TRACE_VERSION = 1
HEADER_FILE = "trace.json"
INITIAL_FILE = "initial.safetensors"
AGGREGATE_FILE = "aggregate.safetensors"
REPLY_FILE = "reply.json"
RECEIVED_FILE = "received.safetensors"
SENT_FILE = "sent.safetensors"
EXTRAS_FILE = "extras.safetensors"
ROUND_FILE = "round.json"
ROUND_PREFIX, REPLY_PREFIX = "round_", "client_"
EVALUATION_PREFIX, SEEN_PREFIX = "evaluation_", "seen_"
ORDER_KEY = "order"  # in a safetensors file's metadata, as the format itself does not keep it

Dtype = Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16)$")]


class _File(BaseModel):
    model_config = ConfigDict(defer_build=True, strict=True, ser_json_inf_nan="constants")


class Header(_File):
    """`trace.json`. What is None is not known, and so not checked."""

    format_version: int
    dtypes: dict[str, Dtype]
    trainable: list[str] | None = None
    clients: list[ClientId] | None = None  # all of them; a round that names no draw has each
    clients_per_round: int | None = None
    evaluates: bool = False  # every client evaluates each new model
    rounds: int | None = None
    settings: dict[str, float | str] = {}  # what every client is to be told
    settings_may_change: bool = False  # the server is a user's, and may choose others


class ReplyEntry(_File):
    """`reply.json`: a client's own account of one call."""

    client: ClientId
    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    status: ReplyStatus = "ok"
    node: str | None = None
    told: dict[str, float | str] = {}
    metrics: dict[str, float] = {}
    state: tuple[str, str] = ("", "")
    training: list[TrainingGap] = []
    seconds: float = 0.0  # spent on writing the arrays


class RoundEntry(_File):
    """`round.json`: what the server decided and reported."""

    drawn: list[ClientId] | None = None
    sampled: list[ClientId] | None = None
    excluded: list[ClientId] = []
    reported: dict[str, float] = {}


class EvaluationEntry(_File):
    """`evaluation_<anything>.json`: a client's own account of one evaluation."""

    client: ClientId
    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    metrics: dict[str, float]
    model: str

    def evaluation(self) -> Evaluation:
        """As the audit reads it."""
        return Evaluation(**dict(self))


def round_folder(trace: Path, number: int) -> Path:
    """Where one round's files lie."""
    return trace / f"{ROUND_PREFIX}{number}"
