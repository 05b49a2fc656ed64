"""The version of the stored formats, and opening a stored file."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from fltest._base.errors import FLTestError

FORMAT_VERSION = 2


class Record(BaseModel):
    """The base of what is stored. Unknown keys are ignored."""

    model_config = ConfigDict(defer_build=True)


class _Versioned(Record):
    format_version: int


Stored = TypeVar("Stored", bound=Record)


def read_stored(model: type[Stored], path: str | Path) -> Stored:
    """Open a file of this or an earlier format, or say why it cannot be."""
    content = Path(path).read_bytes()
    try:
        if _Versioned.model_validate_json(content).format_version > FORMAT_VERSION:
            raise FLTestError(f"{path} was written by a later FLTest; upgrade to read it")
        return model.model_validate_json(content)
    except ValidationError as error:
        raise FLTestError(f"{path} is damaged: {error.errors()[0]['msg']}") from None
