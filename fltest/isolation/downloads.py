"""What an app has downloaded, kept in FLTest's own cache so that the next audit finds it.

Two kinds of new file are kept. Those in a library's own store of named datasets and models are put back at their
paths. Those that hold the body of an HTTP response are given out by `responses.py`, for that URL alone. Nothing else
outlives an audit, since a checkpoint or a stored partition would change the next one's result.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from fltest._base.files import copy_file
from fltest.isolation.responses import KEPT, Bodies

CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_HOME",
    "KERAS_HOME",
    "SCIKIT_LEARN_DATA",
    "TFDS_DATA_DIR",
    "NLTK_DATA",
    "KAGGLEHUB_CACHE",
)
_LARGEST_COPY = 4096  # a lock file must not be a link


def _named(variable: str, default: Path) -> Path:
    return Path(os.path.expanduser(os.environ.get(variable) or default)).resolve()  # noqa: PTH111  never raises


def _libraries_stores(home: Path, cache: Path) -> list[Path]:
    """Those of torch and Keras are not here, since they know a download only by its file's name."""
    hugging_face = _named("HF_HOME", cache / "huggingface")
    return [
        _named("HF_HUB_CACHE", hugging_face / "hub"),
        _named("HF_DATASETS_CACHE", hugging_face / "datasets"),
        _named("KAGGLEHUB_CACHE", home / ".cache/kagglehub"),
        _named("SCIKIT_LEARN_DATA", home / "scikit_learn_data"),
        _named("TFDS_DATA_DIR", home / "tensorflow_datasets"),
        _named("NLTK_DATA", home / "nltk_data"),
    ]


def _files_below(root: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each file and link of a tree that is laid out as the file system is, with the path that it stands for."""
    for place, folders, names in os.walk(root):
        for file in (Path(place, name) for name in (*folders, *names)):
            if file.is_symlink() or file.is_file():
                yield file, "/" / file.relative_to(root)


class Downloads:
    """They are shared by all apps. `app` is the folder of the one that is audited."""

    def __init__(self, app: Path, home: Path, scratch: Path) -> None:
        cache = _named("XDG_CACHE_HOME", home / ".cache")
        # An app that lies in a library's folder does not make its checkpoints downloads.
        self._libraries = [folder for folder in _libraries_stores(home, cache) if not app.is_relative_to(folder)]
        self._scratch, self._store = scratch, (cache / "fltest" / "downloads").resolve()
        self._by_path, self._by_url = self._store / "libraries", self._store / "responses"

    def is_a_librarys(self, real: Path) -> bool:
        """Whether the path lies in a library's own store."""
        return any(map(real.is_relative_to, self._libraries))

    def lay_out(self, open_way: Callable[[Path], Path]) -> None:
        """Offer the kept responses, and link each library's kept file into a layer unless the user has one there."""
        (self._scratch / KEPT).symlink_to(self._by_url)
        for kept, real in _files_below(self._by_path):
            with suppress(OSError):
                if self.is_a_librarys(real) and not os.path.lexists(real) and real.parent.resolve() == real.parent:
                    place = open_way(real.parent) / real.name
                    is_small = kept.lstat().st_size <= _LARGEST_COPY
                    copy_file(kept, place, follows_link=False) if is_small else place.symlink_to(kept)

    def keep(self, files: Path, before: float) -> None:
        """Store the downloads in a layer's `files` that were last changed before that time, in nanoseconds."""
        bodies = Bodies(self._scratch)
        with suppress(OSError):
            self._store.mkdir(mode=0o700, parents=True)  # a download may have needed a login
        for file, real in _files_below(files):
            with suppress(OSError):  # a cache that is full or read-only costs another download
                if file.is_symlink() and file.readlink().is_absolute():  # to a real or kept file, or into this layer
                    continue
                if self.is_a_librarys(real):
                    if not os.path.lexists(real) and file.lstat().st_ctime_ns < before:
                        copy_file(file, self._by_path / real.relative_to("/"), follows_link=False)
                elif (place := bodies.place_of(file)) and not (kept := self._by_url / place).exists():
                    shutil.rmtree(kept.parent, ignore_errors=True)  # the URL's older version
                    copy_file(file, kept)
