"""Files that are either whole or absent."""

import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write under another name and then rename, making the folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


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
