"""The pydantic base and the field types that every part of a config is made from."""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetJsonSchemaHandler, model_validator
from pydantic_core import CoreSchema, core_schema


@dataclass(frozen=True)
class UnknownKey:
    """Stands for the value of an unknown key, so that pydantic's error carries the suggestion."""

    suggestion: str


def suggest(word: str, known: Iterable[str]) -> str:
    """Advice for an unknown word: the closest known one, or all of them."""
    by_folded = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_folded, n=1)
    if close:
        return f"did you mean '{by_folded[close[0]]}'?"
    return f"choose from {', '.join(by_folded.values())}" if by_folded else "remove it"


class Model(BaseModel):
    """Immutable, finite, and closed to unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _note_unknown_keys(cls, data: Any) -> Any:
        known = cls.__pydantic_fields__
        if not isinstance(data, dict) or data.keys() <= known.keys():
            return data
        return {
            str(key): value if key in known else UnknownKey(suggest(str(key), known)) for key, value in data.items()
        }


def _whole_number(value: Any) -> Any:
    # Pydantic reads "1e3" as a float only.
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value.strip()):
        return float(value)
    return value


Natural = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]

CODE_REFERENCE = r"^(.+\.py|[\w.]+):[^\W\d]\w*$"


def _fold(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


class OneOf:
    """Annotates a string that is one of `names` however it is spelt, or a path that matches `or_path`."""

    def __init__(
        self, what: str, names: Iterable[str], aliases: Mapping[str, str] | None = None, or_path: str = ""
    ) -> None:
        self.what = what
        self.names = list(names)
        self.or_path = or_path
        self._spellings = {_fold(name): name for name in self.names}
        self._spellings |= {_fold(alias): name for alias, name in (aliases or {}).items()}

    def find(self, text: str) -> str | None:
        """The name that a text spells, if any."""
        return self._spellings.get(_fold(text))

    def read(self, text: str) -> str:
        """The name that a text stands for, or a ValueError with a suggestion."""
        text = text.strip()
        if self.or_path and re.match(self.or_path, text):
            path = text.replace("\\", "/")
            return path.removeprefix("./") if re.match(self.or_path, path.removeprefix("./")) else path
        if _fold(text) not in self._spellings:
            raise ValueError(f"unknown {self.what} '{text}'; {suggest(text, self.names)}")
        return self._spellings[_fold(text)]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self.read, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> Any:
        named = {"enum": list(dict.fromkeys([*self.names, *self._spellings]))}
        return {"anyOf": [named, {"type": "string", "pattern": self.or_path}]} if self.or_path else named
