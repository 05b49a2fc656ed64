"""The version of the stored formats, and opening a stored file."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from fltest._base.errors import FLTestError
from fltest._base.seeds import stable_hash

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


def with_checksum(record: Record) -> str:
    """The record as JSON, with a digest of its content that `is_intact` checks."""
    content = json.loads(record.model_dump_json())
    return json.dumps(content | {"checksum": _checksum(content)}, indent=1, ensure_ascii=False)


def is_intact(path: str | Path) -> bool:
    """Whether a file that opens still says what was written. Format 1 has no checksum."""
    content = json.loads(Path(path).read_bytes())
    return content.get("checksum") == _checksum(content) or (
        content["format_version"] == 1 and "checksum" not in content
    )


def _checksum(content: dict[str, Any]) -> str:
    return stable_hash(content | {"checksum": None})
