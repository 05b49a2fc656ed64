"""What lets a long cell on the reference go on from its last finished round."""

import json
import pickle
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fltest._base.sources import file_digest
from fltest.records.cells import KEPT_FOLDER

FIRST_SECONDS = 3  # a cell that ends sooner stores nothing
MOST_SHARE = 0.05  # of a cell's time
_PLACES = ("clients", "rounds", "warnings", "imported", KEPT_FOLDER, "audit.json")
_STATE = "state.pickle"


class Checkpoint:
    """A zip file of the server's objects and of the scratch folder's records. Its cell's fingerprint vouches for it."""

    def __init__(self, file: Path, scratch: Path, base_dir: str, is_edited: Callable[[], object]) -> None:
        self._file, self._scratch, self._base_dir, self._is_edited = file, scratch, base_dir, is_edited
        self._due = time.monotonic() + FIRST_SECONDS

    def save(self, state: Any) -> None:
        """Between rounds, if one is due. A cell that cannot store one goes on without."""
        if (start := time.monotonic()) < self._due or self._is_edited():
            return
        draft = self._file.with_suffix(".partial")
        try:
            with zipfile.ZipFile(draft, "w") as archive:
                with archive.open(_STATE, "w", force_zip64=True) as entry:
                    pickle.dump(state, entry)
                for place in map(self._scratch.joinpath, _PLACES):
                    for file in filter(Path.is_file, [place, *place.rglob("*")]):
                        archive.write(file, file.relative_to(self._scratch))
            draft.replace(self._file)
            self._due = start + (time.monotonic() - start) / MOST_SHARE
        except (
            OSError,
            pickle.PicklingError,
            AttributeError,
            TypeError,
        ) as error:  # a user's formula may hold anything
            print(f"no checkpoint can be stored, so this cell would start again: {error}", flush=True)
            draft.unlink(missing_ok=True)
            self._due = float("inf")

    def restore(self) -> Any:
        """What was saved, with the records back in the scratch folder; None without a whole and current one."""
        try:
            with zipfile.ZipFile(self._file) as archive:
                names = [name for name in archive.namelist() if name != _STATE]
                if archive.testzip():
                    return None
                imported = (json.loads(archive.read(name)) for name in names if name.startswith("imported/"))
                if any(file_digest(Path(self._base_dir, name)) != digest for name, digest in imported):
                    return None
                state = pickle.loads(archive.read(_STATE))
                archive.extractall(self._scratch, names)
        except (FileNotFoundError, zipfile.BadZipFile, ImportError):
            return None
        return state
