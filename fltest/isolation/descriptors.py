"""The files that a process has open or mapped, which it can change without naming them again."""

import ctypes
import errno
import fcntl
import mmap
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fltest.isolation import kernel
from fltest.isolation.journal import LARGEST_COPY

_AT_THAT_ADDRESS = 0x10
_LASTING_FLAGS = os.O_ACCMODE | os.O_APPEND | getattr(os, "O_PATH", 0)


class OpenFile(NamedTuple):
    """A descriptor of a regular file or a folder. The path of one that was deleted leads nowhere."""

    descriptor: int
    path: Path
    flags: int


class _Map(NamedTuple):
    address: int
    size: int
    offset: int
    path: Path


def open_files() -> list[OpenFile]:
    """Return the regular files and the folders that this process has open."""
    found = []
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # such as the descriptor that listed them
            mode = os.fstat(descriptor := int(link.name)).st_mode
            if (stat.S_ISREG(mode) or stat.S_ISDIR(mode)) and link.readlink().is_absolute():
                found.append(OpenFile(descriptor, link.readlink(), fcntl.fcntl(descriptor, fcntl.F_GETFL)))
    return found


def _shared_maps() -> Iterator[_Map]:
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        if " rw-s " in line:
            span, _, offset, _, _, *name = line.split(None, 5)
            start, end = (int(address, 16) for address in span.split("-"))
            if name and name[0].startswith("/") and not Path(name[0]).is_char_device():
                yield _Map(start, end - start, int(offset, 16), Path(name[0]))


def writable_paths() -> set[Path]:
    """Return the files that this process can write through a descriptor or a map."""
    paths = {file.path for file in open_files() if file.flags & os.O_ACCMODE} | {one.path for one in _shared_maps()}
    return set(filter(Path.is_file, paths))


def reopen_all(*, discards_output: bool) -> None:
    """Make this fork share no open file, offset or memory with its parent.

    Each file is opened again by its path, so a write goes where the fork's other writes go. A file without a path is
    copied. With `discards_output`, what is written to a file that is open for nothing else goes nowhere.
    """
    for file in open_files():
        is_discarded = discards_output and file.flags & os.O_WRONLY
        own = os.memfd_create("discarded") if is_discarded else _opened_again(file)
        with suppress(OSError):  # not every descriptor has an offset
            os.lseek(own, os.lseek(file.descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(own, file.descriptor, inheritable=os.get_inheritable(file.descriptor))
        os.close(own)
    for shared in _shared_maps():
        _map_again(shared)


def _opened_again(file: OpenFile) -> int:
    if file.flags & os.O_ACCMODE:
        _check_size(os.fstat(file.descriptor).st_size, file.path)
    with suppress(OSError):
        return os.open(file.path, file.flags & _LASTING_FLAGS)
    same = Path(f"/proc/self/fd/{file.descriptor}")
    if not file.flags & os.O_ACCMODE:
        return os.open(same, os.O_RDONLY)
    copy = os.memfd_create("copy")
    if file.flags & os.O_RDWR:
        with same.open("rb") as content, open(copy, "wb", closefd=False) as target:
            shutil.copyfileobj(content, target)
    fcntl.fcntl(copy, fcntl.F_SETFL, file.flags & os.O_APPEND)
    return copy


def _check_size(size: int, path: Path) -> None:
    if size > LARGEST_COPY:
        raise OSError(errno.EFBIG, f"{path.name} is open for writing, and too large for FLTest to copy")


def _map_again(shared: _Map) -> None:
    _check_size(shared.size, shared.path)
    try:
        own, offset = os.open(shared.path, os.O_RDWR), shared.offset
    except OSError:
        own, offset = os.memfd_create("copy"), 0
        with open(own, "wb", closefd=False) as copy:
            copy.write((ctypes.c_char * shared.size).from_address(shared.address))
    rights, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _AT_THAT_ADDRESS
    kernel.call("mmap", shared.address, shared.size, rights, flags, own, offset)
    os.close(own)
