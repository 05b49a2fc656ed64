"""Files that are either whole or absent."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Give another name to write under, and then rename the file. Its folder is made if need be."""
    # It looks first, since in an audit each call that may change a file waits for the monitor.
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        draft.replace(path)
    except BaseException as error:
        draft.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file that no reader can find half written."""
    with draft_of(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def copy_file(source: Path, target: Path, *, follows_link: bool = True) -> None:
    """Copy a file with its mode and its times, in place of whatever `target` is."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        shutil.copy2(source, draft, follow_symlinks=follows_link)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(folder: Path) -> None:
    """Makes the folder, and raises now what writing in it would raise after hours of training."""
    probe = folder / f".{uuid.uuid4().hex}.probe"
    try:
        write_atomically(probe, "probe")
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(folder)) from None
    probe.unlink()
