"""The folder of a prepared dataset."""

import hashlib
from contextlib import suppress
from pathlib import Path

from fltest._base.files import write_atomically

CHECKSUMS_FILE = "checksums.txt"  # written last


def _checksums(folder: Path) -> bytes:
    lines = []
    for file in sorted(filter(Path.is_file, [*folder.glob("*.npy"), *folder.glob("*/*")])):
        with file.open("rb") as content:
            lines.append(f"{hashlib.file_digest(content, 'sha256').hexdigest()}  {file.name}\n")
    return "".join(lines).encode()


def seal_data(folder: Path) -> None:
    """Note what the arrays in the folder hold, and a model beside them."""
    write_atomically(folder / CHECKSUMS_FILE, _checksums(folder))


def data_is_intact(folder: Path) -> bool:
    """Whether they are all there, and still hold that."""
    with suppress(OSError):
        return (folder / CHECKSUMS_FILE).read_bytes() == _checksums(folder) != b""
    return False
