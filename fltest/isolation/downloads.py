"""What an app has downloaded, kept in FLTest's own cache so that the next audit finds it.

Two kinds of new file are kept: those in the libraries' cache folders, and those that hold the body of an HTTP
response. Nothing else outlives an audit, since a checkpoint or a stored partition would change the next one's result.
"""

import http.client
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from fltest._base.files import copy_file, write_atomically
from fltest._base.seeds import stable_hash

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
)
_CACHES_AT_HOME = (".cache", ".keras", "scikit_learn_data", "tensorflow_datasets", "nltk_data")
_RESPONSES = "responses"  # in the scratch folder: the first bytes of each, under a name that starts with its length
_FIRST_BYTES = 256
_LARGEST_COPY = 4096  # a lock file must not be a link


def note_responses(scratch: Path) -> None:
    """Make this process note each file that it fetches through `urllib` or `requests`."""
    begin = http.client.HTTPResponse.begin

    def noting(response: http.client.HTTPResponse) -> None:
        begin(response)
        if response.status == http.client.OK and response.length:
            with suppress(OSError):  # the app's own read will raise it again
                name = f"{response.length}-{uuid.uuid4().hex}"
                write_atomically(scratch / _RESPONSES / name, response.peek()[:_FIRST_BYTES])

    http.client.HTTPResponse.begin = noting  # type: ignore[method-assign, assignment]


def _files_below(root: Path, folder: Path = Path("/")) -> Iterator[tuple[Path, Path]]:
    """Yield each file and link of a tree that is laid out as the file system is, with the path that it stands for."""
    for place, folders, names in os.walk(root / folder.relative_to("/")):
        for file in (Path(place, name) for name in (*folders, *names)):
            if file.is_symlink() or file.is_file():
                yield file, "/" / file.relative_to(root)


class Downloads:
    """The libraries' caches are shared by all apps, and the other downloads belong to the app in the folder `app`."""

    def __init__(self, app: Path) -> None:
        home = Path(os.path.expanduser("~"))  # noqa: PTH111  never raises
        named = [Path(os.environ[name]).expanduser() for name in CACHE_VARIABLES if os.environ.get(name)]
        self._caches = [folder.resolve() for folder in (*named, *(home / name for name in _CACHES_AT_HOME))]
        self._app = app
        self._store = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache", "fltest", "downloads").resolve()
        self._shared, self._own = self._store / "caches", self._store / stable_hash(str(app))

    def lay_out(self, open_way: Callable[[Path], Path], *, with_own: bool) -> bool:
        """Link each kept file into a layer, unless the user has one there. Return whether any is the app's own."""
        has_own = False
        for store in (self._shared, self._own) if with_own else (self._shared,):
            for kept, real in _files_below(store):
                with suppress(OSError):
                    if not os.path.lexists(real) and real.parent.resolve() == real.parent:
                        place = open_way(real.parent) / real.name
                        is_small = kept.lstat().st_size <= _LARGEST_COPY
                        copy_file(kept, place, follows_link=False) if is_small else place.symlink_to(kept)
                        has_own |= store == self._own
        return has_own

    def keep(self, files: Path, scratch: Path, before: float) -> None:
        """Store the downloads in a layer's `files` that were last changed before that time, in nanoseconds."""
        responses = list(scratch.glob(f"{_RESPONSES}/[!.]*"))
        with suppress(OSError):
            self._store.mkdir(mode=0o700, parents=True)  # a cache may hold a login's token
        for file, real in _files_below(files):
            with suppress(OSError):  # a cache that is full or read-only costs another download
                if os.path.lexists(real) or real.is_relative_to(self._store) or file.lstat().st_ctime_ns >= before:
                    continue
                if file.is_symlink() and file.readlink().is_absolute():  # to a kept file, or into this layer
                    continue
                # An app that lies in a cache folder does not make its checkpoints downloads.
                if any(map(real.is_relative_to, self._caches)) and not real.is_relative_to(self._app):
                    copy_file(file, self._shared / real.relative_to("/"), follows_link=False)
                elif not file.is_symlink() and any(_is_body_of(response, file) for response in responses):
                    copy_file(file, self._own / real.relative_to("/"))


def _is_body_of(response: Path, file: Path) -> bool:
    if not response.name.startswith(f"{file.stat().st_size}-"):
        return False
    with file.open("rb") as content:
        return content.read(_FIRST_BYTES).startswith(response.read_bytes())
