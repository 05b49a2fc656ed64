"""The files of a trace."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from fltest._base.rounds import ClientId

TRACE_VERSION = 1
HEADER_FILE = "trace.json"
INITIAL_FILE = "initial.safetensors"
AGGREGATE_FILE = "aggregate.safetensors"
REPLY_FILE = "reply.json"
RECEIVED_FILE = "received.safetensors"
SENT_FILE = "sent.safetensors"
EXTRAS_FILE = "extras.safetensors"
ROUND_PREFIX, REPLY_PREFIX = "round_", "client_"
ORDER_KEY = "order"  # in a safetensors file's metadata, as the format itself does not keep it

Dtype = Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16)$")]


class _File(BaseModel):
    model_config = ConfigDict(defer_build=True, strict=True, ser_json_inf_nan="constants")


class Header(_File):
    """`trace.json`. What is None is not known, and so not checked."""

    format_version: int
    dtypes: dict[str, Dtype]
    trainable: list[str] | None = None
    clients: list[ClientId] | None = None  # who is drawn in every round
    rounds: int | None = None
    settings: dict[str, float | str] = {}  # what every client is to be told
    settings_may_change: bool = False  # the server is a user's, and may choose others


class ReplyEntry(_File):
    """`reply.json`: a client's own account of one call."""

    client: ClientId
    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    status: Literal["ok", "failed"] = "ok"
    node: str | None = None
    told: dict[str, float | str] = {}
    metrics: dict[str, float] = {}
    seconds: float = 0.0  # spent on writing the arrays


def round_folder(trace: Path, number: int) -> Path:
    """Where one round's files lie."""
    return trace / f"{ROUND_PREFIX}{number}"
