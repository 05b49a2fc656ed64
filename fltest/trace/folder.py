"""A trace that lies in a folder. No two calls write one file, so several processes can share it.

Whatever is wrong with a stored trace is an error that names the file.
"""

import hashlib
import io
import re
import shutil
import uuid
from functools import cached_property
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import numpy as np
from pydantic import BaseModel, ValidationError

from fltest._base.errors import FLTestError
from fltest._base.files import write_atomically
from fltest.trace.format import END_FILE, HEADER_FILE, ROUND_PREFIX, Aggregation, CallEntry, End, Header
from fltest.trace.trace import LARGEST_HELD, Trace

Content = TypeVar("Content", bound=BaseModel)
MOST_REMEMBERED = 256
TENSORS_FOLDER, AGGREGATION_FILE, CALL_PREFIX = "tensors", "aggregation.json", "call_"


def round_folder(trace: Path, number: int) -> Path:
    """Return where one round's files lie."""
    return trace / f"{ROUND_PREFIX}{number}"


def require(file: Path) -> None:
    """Raise an error if a file of a trace is missing."""
    if not file.is_file():
        raise FLTestError(f"{file} is missing: the trace is cut short")


def read_json(model: type[Content], file: Path) -> Content:
    """Open one of a trace's JSON files."""
    require(file)
    try:
        return model.model_validate_json(file.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{key}: " for key in first["loc"][:1])
        raise FLTestError(f"{file} is malformed: {place}{first['msg']}") from None


def checked(array: np.ndarray, file: Path) -> np.ndarray:
    """Return a tensor that was read from the file, if it holds real numbers or booleans."""
    if array.dtype.kind not in "biuf":
        raise FLTestError(f"{file} is malformed: a tensor has the type {array.dtype}")
    return array


class FolderTrace(Trace):
    """Each tensor is one `.npy` file, named by its digest. Nothing is read before it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._small: dict[str, np.ndarray] = {}  # the last ones read, since every client is given the same model

    @cached_property
    def header(self) -> Header:  # type: ignore[override]
        """What the trace says of the whole run."""
        header = read_json(Header, file := self.folder / HEADER_FILE)
        if header.initial.keys() != header.dtypes.keys() or not header.dtypes.keys() >= set(header.trainable or ()):
            raise FLTestError(f"{file} is malformed: it names other tensors than the initial model has")
        return header

    def _file_of(self, key: str) -> Path:
        if not re.fullmatch(r"[\w-]+", key):
            raise FLTestError(f"{self.folder} is malformed: '{key}' is no key of a tensor")
        return self.folder / f"{TENSORS_FOLDER}/{key}.npy"

    def put(self, array: np.ndarray) -> str:
        array = np.asarray(array, order="C")
        hasher = hashlib.sha256(f"{array.dtype.str} {array.shape}".encode())
        hasher.update(array.data)
        if not (file := self._file_of(key := hasher.hexdigest()[:32])).exists():
            np.save(content := io.BytesIO(), array, allow_pickle=False)
            write_atomically(file, content.getvalue())
        return key

    def tensor(self, key: str) -> np.ndarray:
        if key not in self._small:
            if (array := self._read(self._file_of(key))).nbytes > LARGEST_HELD:
                return array
            if len(self._small) == MOST_REMEMBERED:
                self._small.clear()
            self._small[key] = array
        return self._small[key]

    def _read(self, file: Path) -> np.ndarray:
        require(file)
        try:
            mode = "c" if file.stat().st_size > 16 * LARGEST_HELD else None  # each map holds a file open
            return checked(np.asarray(np.load(file, mode, allow_pickle=False)), file)  # type: ignore[arg-type]
        except FLTestError:
            raise
        except Exception as error:  # NumPy's parser of headers raises many kinds
            raise FLTestError(f"{file} is cut short or malformed: {error}") from None

    def entries(self, number: int) -> dict[str, CallEntry]:
        files = round_folder(self.folder, number).glob(f"{CALL_PREFIX}*.json")
        return {f"{number}/{file.stem}": read_json(CallEntry, file) for file in files}

    def aggregation(self, number: int) -> Aggregation:
        file = round_folder(self.folder, number) / AGGREGATION_FILE
        return read_json(Aggregation, file) if file.exists() else Aggregation()

    def numbers(self) -> list[int]:
        names = (path.name.removeprefix(ROUND_PREFIX) for path in self.folder.glob(f"{ROUND_PREFIX}*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def end(self) -> End | None:
        return read_json(End, self.folder / END_FILE)

    def write(self, entry: Header | CallEntry | Aggregation | End, number: int = 0) -> str:
        file = self.folder / (HEADER_FILE if isinstance(entry, Header) else END_FILE)
        if isinstance(entry, CallEntry):
            name = f"{CALL_PREFIX}{quote(str(entry.client), safe='')[:60]}_{uuid.uuid4().hex[:12]}.json"
            file = round_folder(self.folder, number) / name
        elif isinstance(entry, Aggregation):
            file = round_folder(self.folder, number) / AGGREGATION_FILE
        write_atomically(file, entry.model_dump_json(exclude_defaults=not isinstance(entry, Header)))
        return f"{number}/{file.stem}"

    def cut_short(self, number: int, what: str) -> FLTestError:
        return FLTestError(f"{round_folder(self.folder, number)} {what}: the trace is cut short")

    def drop(self, number: int) -> None:
        """Delete a round that is judged, with the tensors that nothing else needs."""
        own = self._keys_in(number)
        shutil.rmtree(round_folder(self.folder, number))
        needed = set(self.header.initial.values()).union(*map(self._keys_in, self.numbers()))
        for key in own - needed:
            self._file_of(key).unlink()

    def _keys_in(self, number: int) -> set[str]:
        made = self.aggregation(number)
        records = [
            one for entry in self.entries(number).values() for one in (*entry.given.values(), *entry.sent.values())
        ]
        return {key for keys in (*records, made.before or {}, made.after or {}) for key in keys.values()}
