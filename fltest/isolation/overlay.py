"""A private view of the whole file system, in which every file can be read and every change goes to a layer.

Each tree is the lower part of an overlay mount, and `<layer>/files/<its path>` is the upper part. The kernel lets an
ordinary user overlay only a tree that has no mount below it, so a folder with one is rebuilt entry by entry.
"""

import ctypes
import itertools
import os
import re
import stat
import struct
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from fltest._base.files import copy_file
from fltest.isolation import kernel
from fltest.isolation.landlock import SHARED_MEMORY

SOURCE = "fltest"  # names our overlays in the table of mounts
LARGEST_COPY = 2**24  # of a file that no overlay can cover; a larger one is read-only
MOST_ADOPTED = 20_000  # entries near the app that are looked at for another owner
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _MOVE, _RECURSIVE, _PRIVATE, _DETACH = 0x1000, 0x2000, 0x4000, 0x40000, 2
_READ_ONLY, _WHOLE_TREE = struct.pack("4Q", 1, 0, 0, 0), 0x8000
_CAPABILITIES_V3, _CAP_SYS_PTRACE, _PR_CAPBSET_DROP = 0x20080522, 19, 24


def enter_namespace() -> None:
    """Give this process mounts of its own. An ordinary user needs a user namespace for that, and keeps their id."""
    try:
        kernel.call("unshare", _NEW_MOUNTS)
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        kernel.call("unshare", _NEW_MOUNTS | _NEW_USER)
        for name, text in {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
    kernel.call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)


def mount_memory(folder: Path) -> None:
    """Put an empty file system in memory there."""
    kernel.call("mount", "tmpfs", folder, "tmpfs", 0, "mode=700")


def unmount(place: Path | str) -> None:
    """Take away the mount there, with all below it."""
    kernel.call("umount2", place, _DETACH)


def _mounts() -> Iterator[tuple[Path, str, str]]:
    """Yield the place, the type and the source of each mount."""
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        place = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split(b" ")[4])
        kind, source = os.fsdecode(line.partition(b" - ")[2]).split(" ")[:2]
        yield Path(os.fsdecode(place)), kind, source


def _sees_every_owner() -> bool:
    return Path("/proc/self/uid_map").read_text().split() == ["0", "0", str(2**32 - 1)]


def _held(folder: Path | str, stack: ExitStack) -> str:
    """Return a path that leads to the folder whatever is mounted over it, and has no comma or colon to be quoted."""
    descriptor = os.open(folder, os.O_PATH)
    stack.callback(os.close, descriptor)
    return f"/proc/self/fd/{descriptor}"


def mount_overlay(lower: Path | str, upper: Path, work: Path, target: Path) -> None:
    """Show `lower` at `target`, with all changes going to `upper`."""
    for folder in (upper, work):
        folder.mkdir(parents=True, exist_ok=True)
    # `volatile` spares the sync of the whole disk at the end. Only the real root may rename the lower folders.
    options = "volatile,index=off," + ("redirect_dir=on,metacopy=off" if _sees_every_owner() else "userxattr")
    with ExitStack() as stack:
        parts = {"lowerdir": lower, "upperdir": upper, "workdir": work}
        options += "".join(f",{name}={_held(folder, stack)}" for name, folder in parts.items())
        kernel.call("mount", SOURCE, target, "overlay", 0, options)


def try_overlay_in(folder: Path) -> None:
    """Raise OSError unless the folder can hold a layer, as a network's file system or another overlay cannot."""
    lower = Path(tempfile.mkdtemp(dir=folder))
    mount_overlay(lower, Path(f"{lower}-upper"), Path(f"{lower}-work"), lower)
    try:
        (lower / "written").touch()
    finally:
        unmount(lower)


def _bind_read_only(real: Path, target: Path) -> None:
    kernel.call("mount", real, target, None, _BIND | _RECURSIVE, None)
    try:
        kernel.call("mount_setattr", kernel.AT_FDCWD, target, _WHOLE_TREE, _READ_ONLY, len(_READ_ONLY))
    except OSError:
        unmount(target)
        raise


def _service_sockets() -> set[Path]:
    """Return the socket files of this machine's services, which an overlay would disconnect."""
    lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
    return {Path(os.path.realpath(name)) for line in lines if (name := line.split(None, 7)[-1]).startswith("/")}


class View:
    """`needed` are folders that must be writable even where the folder above them cannot be listed."""

    def __init__(self, layer: Path, needed: Iterable[Path]) -> None:
        self.files, self._layer, self._root = layer / "files", layer, layer / "root"
        self._numbers = itertools.count()
        self.files.mkdir()
        mounts = list(_mounts())
        self._above_mounts = {parent for place, _, _ in mounts for parent in place.parents}
        # To list an automounter's folder would mount all that it offers.
        on_top = {place: kind for place, kind, _ in mounts}
        self._left_whole = {Path("/sys"), Path("/dev"), *(place for place in on_top if on_top[place] == "autofs")}
        self._ways = {step for place in (*needed, SHARED_MEMORY) for step in (place, *place.parents)}

    def upper(self, real: Path) -> Path:
        """Return the place in the layer that takes the changes to an absolute path."""
        return self.files / real.relative_to("/")

    def open_way(self, real: Path) -> Path:
        """Give a resolved folder and all above it their places in the layer, and return its own."""
        for step in (*reversed(real.parents), real):
            if not self.upper(step).exists():
                self.upper(step).mkdir()
                with suppress(OSError):
                    facts = step.stat()
                    self.upper(step).chmod(stat.S_IMODE(facts.st_mode) | stat.S_IRWXU)
                    os.chown(self.upper(step), facts.st_uid, facts.st_gid)
        return self.upper(real)

    def adopt(self, folder: Path) -> None:
        """Put into the layer what the user may change in or beside the folder, and shares with an owner or a group.

        A user namespace knows one user and one group, and an overlay cannot copy what belongs to any other.
        """
        if _sees_every_owner():
            return
        own = (os.geteuid(), os.getegid())
        for path in itertools.islice(itertools.chain(_tree(folder), _tree(folder.parent)), MOST_ADOPTED):
            with suppress(OSError):
                facts = path.lstat()
                if (facts.st_uid, facts.st_gid) == own or not os.access(path, os.W_OK):
                    continue
                if stat.S_ISDIR(facts.st_mode):
                    self.open_way(path)
                elif stat.S_ISREG(facts.st_mode) and facts.st_size <= LARGEST_COPY and _is_near(path, folder):
                    copy_file(path, self.open_way(path.parent) / path.name)

    def enter(self, writable: Path) -> None:
        """Make the view this process's file system, in which only the folder `writable` is still the real one."""
        kernel.call("unshare", _NEW_MOUNTS)
        self._root.mkdir()
        kernel.call("mount", self.files, self._root, None, _BIND, None)
        self._rebuild(Path("/"))
        for socket in _service_sockets():
            with suppress(OSError):
                _bind_read_only(socket, self._target(socket))
        kernel.call("mount", writable, self._target(writable), None, _BIND, None)
        os.chdir(self._root)
        kernel.call("mount", ".", "/", None, _MOVE, None)
        os.chroot(".")
        _stop_seeing_other_processes()

    def _target(self, real: Path) -> Path:
        return self._root / real.relative_to("/")

    def _rebuild(self, folder: Path) -> None:
        for entry in list(folder.iterdir()):
            upper = self.upper(entry)
            with suppress(OSError):  # what cannot be reached from here is missing from the view
                if entry.is_symlink():
                    upper.symlink_to(entry.readlink())
                elif entry.is_dir():
                    self._cover(entry)
                elif entry.is_file() and os.access(entry, os.W_OK | os.R_OK) and entry.stat().st_size <= LARGEST_COPY:
                    copy_file(entry, upper)
                else:
                    upper.touch()
                    _bind_read_only(entry, self._target(entry))

    def _cover(self, folder: Path, *, in_layer: bool = True) -> None:
        """`in_layer` is false where the folder above is the real one, bound read-only."""
        upper, target = self.open_way(folder), self._target(folder)
        work = self._layer / "work" / str(next(self._numbers))
        if folder == Path("/proc"):
            kernel.call("mount", folder, target, None, _BIND | _RECURSIVE, None)
            return
        with suppress(OSError):
            if folder == SHARED_MEMORY:  # it stays in memory
                work.mkdir(parents=True)
                mount_memory(work)
                return mount_overlay(folder, work / "upper", work / "work", target)
            if folder not in self._left_whole and folder not in self._above_mounts:
                return mount_overlay(folder, upper, work, target)
            if folder not in self._left_whole and os.access(folder, os.R_OK):
                if not in_layer:
                    kernel.call("mount", upper, target, None, _BIND, None)
                return self._rebuild(folder)
        _bind_read_only(folder, target)
        for inner in self._ways:
            if inner.parent == folder and inner.is_dir():
                self._cover(inner, in_layer=False)


def _is_near(file: Path, folder: Path) -> bool:
    return file.is_relative_to(folder) or file.parent.parent == folder.parent


def _tree(folder: Path) -> Iterator[Path]:
    """Yield all entries below a folder, the nearest first, without hidden folders and Python environments."""
    waiting = deque([folder])
    while waiting:
        with suppress(OSError):
            entries = list(os.scandir(waiting.popleft()))
            if all(entry.name not in ("pyvenv.cfg", "conda-meta") for entry in entries):
                waiting += [Path(one) for one in entries if one.is_dir(follow_symlinks=False) and one.name[0] != "."]
                yield from map(Path, entries)


def _stop_seeing_other_processes() -> None:
    """With the right to trace them, root could reach the real files through `/proc/<process>/root`."""
    header, sets = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_V3, 0)), (ctypes.c_uint32 * 6)()
    kernel.call("prctl", _PR_CAPBSET_DROP, _CAP_SYS_PTRACE, 0, 0, 0)
    kernel.call("capget", header, sets)
    sets[:3] = [bits & ~(1 << _CAP_SYS_PTRACE) for bits in sets[:3]]
    kernel.call("capset", header, sets)


def temporary_folder_near(folder: Path) -> Path | None:
    """Inside a view, return a place on the same overlay as the folder, since a file can be renamed only within one."""
    overlays = [place for place, _, source in _mounts() if source == SOURCE and folder.is_relative_to(place)]
    return overlays[-1] / ".fltest-tmp" if overlays else None


def add_throwaway_layer(writable: Path) -> None:
    """In a fork of a process inside a view, make all further changes end with the fork.

    Where the kernel stacks no more overlays, and in a folder that was rebuilt, the journal has to undo them.
    """
    here, memory = Path.cwd(), writable / "throwaway"
    memory.mkdir(exist_ok=True)
    kernel.call("unshare", _NEW_MOUNTS)
    mount_memory(memory)
    with ExitStack() as stack:
        layer, real = Path(_held(memory, stack)), _held(writable, stack)
        for number, place in enumerate([place for place, _, source in _mounts() if source == SOURCE]):
            with suppress(OSError):
                mount_overlay(place, layer / f"upper{number}", layer / f"work{number}", place)
        try:
            mount_overlay(real, layer / "upper", layer / "work", writable)
        except OSError:
            kernel.call("mount", real, writable, None, _BIND, None)
    os.chdir(here)
