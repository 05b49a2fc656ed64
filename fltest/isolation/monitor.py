"""Seeing which files and sockets a process and all its descendants use, whatever language they are written in.

The kernel holds each such system call until a thread of the supervisor has read its path and let it go on.
"""

import ctypes
import fcntl
import os
import re
import select
import socket
import struct
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from fltest.isolation import kernel, seccomp


class Use(Enum):
    """What a system call does with a path."""

    READ = auto()  # the content of a file, or the names in a folder
    LOOK = auto()  # whether it exists
    RESOLVE = auto()  # whether it is a link; such a call is a look too
    LIST = auto()  # the entries of a folder that is open
    WRITE = auto()  # the content
    ENTRY = auto()  # makes or removes the name itself
    MOVE = auto()  # renames it, with all that is below it
    STAMP = auto()  # the mode, the owner, the times or an attribute
    BIND = auto()  # a socket takes it as its address
    CONNECT = auto()  # a socket connects to it, or one for a network is made


class Notice(NamedTuple):
    """One use of an absolute path by a thread. A socket's address takes the path's place, and is empty unless local."""

    use: Use
    path: str
    process: int
    socket: str = ""  # as /proc names it


ON_NAMES, ON_SOCKETS = (Use.ENTRY, Use.MOVE), (Use.BIND, Use.CONNECT)
CHANGES = (Use.WRITE, *ON_NAMES, Use.STAMP)
_PLAIN, _AT, _OPEN_FILE = (None, 0), (0, 1), (0, None)  # which arguments hold a folder's descriptor and a path
_CALLS: dict[str, tuple[Use, list[tuple[int | None, int | None]]]] = {
    **dict.fromkeys(("open", "execve"), (Use.READ, [_PLAIN])),
    **dict.fromkeys(("openat", "openat2"), (Use.READ, [_AT])),
    **dict.fromkeys(("stat", "lstat", "access", "readlink"), (Use.LOOK, [_PLAIN])),
    **dict.fromkeys(("newfstatat", "statx", "faccessat", "faccessat2", "readlinkat"), (Use.LOOK, [_AT])),
    **dict.fromkeys(("creat", "truncate"), (Use.WRITE, [_PLAIN])),
    **dict.fromkeys(("mkdir", "rmdir", "unlink"), (Use.ENTRY, [_PLAIN])),
    **dict.fromkeys(("mkdirat", "unlinkat"), (Use.ENTRY, [_AT])),
    "rename": (Use.MOVE, [_PLAIN, (None, 1)]),
    **dict.fromkeys(("renameat", "renameat2"), (Use.MOVE, [_AT, (2, 3)])),
    "link": (Use.ENTRY, [_PLAIN, (None, 1)]),
    "linkat": (Use.ENTRY, [_AT, (2, 3)]),
    "symlink": (Use.ENTRY, [(None, 1)]),
    "symlinkat": (Use.ENTRY, [(1, 2)]),
    **dict.fromkeys(("chmod", "chown", "lchown", "utime", "utimes"), (Use.STAMP, [_PLAIN])),
    **dict.fromkeys(("setxattr", "lsetxattr", "removexattr", "lremovexattr"), (Use.STAMP, [_PLAIN])),
    **dict.fromkeys(("fchmodat", "fchmodat2", "fchownat", "utimensat"), (Use.STAMP, [_AT])),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), (Use.STAMP, [_OPEN_FILE])),
    "getdents64": (Use.LIST, [_OPEN_FILE]),
    "bind": (Use.BIND, []),
    **dict.fromkeys(("connect", "socket"), (Use.CONNECT, [])),
}
_FLAGS = {"open": 1, "openat": 2}  # the argument that says whether the file is opened for writing
_LOOK_FLAGS = {"newfstatat": 3, "statx": 2}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NOTICE, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_RECEIVE, _SEND, _GO_ON = 0xC0502100, 0xC0182101, 1
_SET_FLAGS, _SAME_CORE = 0x40082104, 1
_AT_LINK_ITSELF, _AT_OPEN_FILE = 0x100, 0x1000
_LONGEST_PATH = 4096


class Monitor:
    """Calls `observe` with each such use. It returns an errno to refuse the call, or else 0."""

    def __init__(self, uses: Collection[Use], observe: Callable[[Notice], int]) -> None:
        self._uses, self._observe = uses, observe
        self._names = {kernel.number_of(name): name for name in _CALLS}
        self._ours, self._theirs = socket.socketpair()
        self.saw_everything = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def attach(self) -> None:
        """Start to watch this process, which is a fork of the one that made the monitor."""
        # Most looks are at an open file, or at a link on the way to a module. Only a mirror needs the latter.
        skipped = _AT_OPEN_FILE | (0 if Use.RESOLVE in self._uses else _AT_LINK_ITSELF)
        rules = [
            seccomp.Rule(
                name,
                seccomp.NOTIFY,
                unless_any_bit=(3, skipped) if name == "newfstatat" else None,
                unless_equal=(0, socket.AF_UNIX) if name == "socket" else None,
            )
            for name, (use, _) in _CALLS.items()
            if use in self._uses
        ]
        if Use.READ not in self._uses:
            rules += [seccomp.Rule(name, seccomp.NOTIFY, if_any_bit=(at, _WRITING)) for name, at in _FLAGS.items()]
        listener = seccomp.listen(rules)
        socket.send_fds(self._theirs, [b"l"], [listener])
        os.close(listener)

    def close(self) -> None:
        """Wait for the last call. The watched processes must have ended."""
        self._theirs.close()
        self._thread.join()
        self._ours.close()

    def _serve(self) -> None:
        for listener in socket.recv_fds(self._ours, 1, 1)[1]:
            self.saw_everything, waiting = True, select.poll()
            waiting.register(listener, select.POLLIN)
            with suppress(OSError):  # from Linux 6.6, the two threads can take turns on one core
                fcntl.ioctl(listener, _SET_FLAGS, _SAME_CORE)
            try:
                while waiting.poll()[0][1] != select.POLLHUP:
                    with suppress(FileNotFoundError, InterruptedError):  # the caller was ended or interrupted
                        self._answer(listener)
            except BaseException:
                self.saw_everything = False
                raise
            finally:
                os.close(listener)

    def _answer(self, listener: int) -> None:
        notice, refusal = bytearray(_NOTICE.size), 0
        fcntl.ioctl(listener, _RECEIVE, notice)
        ticket, process, _, number, _, _, *arguments = _NOTICE.unpack(notice)
        try:
            uses = list(_uses(process, self._names[number], arguments))
        except PermissionError:  # the process hides its memory
            uses, self.saw_everything = [], False
            if _CALLS[self._names[number]][0] is Use.CONNECT:
                uses = [Notice(Use.CONNECT, "", process)]
        except (OSError, OverflowError):  # it has gone, or its call is malformed and will fail
            uses = []
        for one in uses:
            refusal = refusal or self._observe(one)
        fcntl.ioctl(listener, _SEND, _ANSWER.pack(ticket, 0, -refusal, 0 if refusal else _GO_ON))


def _uses(process: int, name: str, arguments: list[int]) -> Iterator[Notice]:
    use, places = _CALLS[name]
    if use in ON_SOCKETS:
        yield Notice(use, "", process) if name == "socket" else _on_socket(use, process, *arguments[:3])
    flags = arguments[_FLAGS[name]] if name in _FLAGS else 0
    for folder_at, path_at in places:
        path = _text_at(process, arguments[path_at]) if path_at is not None and arguments[path_at] else ""
        if not path and use not in (Use.STAMP, Use.LIST):  # such as a look at a file that is already open
            continue
        if not path.startswith("/"):
            folder = kernel.AT_FDCWD if folder_at is None else ctypes.c_int(arguments[folder_at]).value
            start = os.readlink(f"/proc/{process}/" + ("cwd" if folder == kernel.AT_FDCWD else f"fd/{folder}"))  # noqa: PTH115
            path = f"{start.rstrip('/')}/{path}" if path else start
        if path.startswith(("/proc/", "/dev/")):
            path = re.sub(r"^/(proc/self|proc/thread-self|dev(?=/fd/))(?=/)", f"/proc/{process}", path)
        if flags & _WRITING:
            yield Notice(Use.WRITE, path, process)
        if not flags & (os.O_WRONLY | os.O_TRUNC):
            yield Notice(use, path, process)
        if name == "lstat" or (name in _LOOK_FLAGS and arguments[_LOOK_FLAGS[name]] & _AT_LINK_ITSELF):
            yield Notice(Use.RESOLVE, path, process)


def _on_socket(use: Use, process: int, descriptor: int, address: int, length: int) -> Notice:
    content = _bytes_at(process, address, min(ctypes.c_uint(length).value, _LONGEST_PATH))
    name = content[2:] if content[:2] == struct.pack("H", socket.AF_UNIX) else b""
    name = name if name.startswith(b"\0") else name.partition(b"\0")[0]  # an abstract one starts with a zero
    link = os.readlink(f"/proc/{process}/fd/{ctypes.c_int(descriptor).value}")  # noqa: PTH115
    return Notice(use, os.fsdecode(name), process, link)


def _text_at(process: int, address: int) -> str:
    return os.fsdecode(_bytes_at(process, address, _LONGEST_PATH).partition(b"\0")[0])


def _bytes_at(process: int, address: int, length: int) -> bytes:
    memory = os.open(f"/proc/{process}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, length, address)
    finally:
        os.close(memory)
