"""The Linux system calls that Python 3.11 does not wrap.

A cell may run in a user's own environment, where FLTest can install nothing, so they are made through ctypes.
"""

import ctypes
import os
import platform
import sys
from typing import Any

_MACHINES = ("x86_64", "aarch64")
_NUMBERS: dict[str, tuple[int, int | None]] = {  # on each of those machines; the second lacks the oldest calls
    "access": (21, None),
    "bind": (49, 200),
    "capget": (125, 90),
    "capset": (126, 91),
    "chmod": (90, None),
    "chown": (92, None),
    "connect": (42, 203),
    "creat": (85, None),
    "execve": (59, 221),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "fremovexattr": (199, 16),
    "fsetxattr": (190, 7),
    "getdents64": (217, 61),
    "landlock_add_rule": (445, 445),
    "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446),
    "lchown": (94, None),
    "link": (86, None),
    "linkat": (265, 37),
    "lremovexattr": (198, 15),
    "lsetxattr": (189, 6),
    "lstat": (6, None),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mmap": (9, 222),
    "mount": (165, 40),
    "mount_setattr": (442, 442),
    "newfstatat": (262, 79),
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "prctl": (157, 167),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "removexattr": (197, 14),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "seccomp": (317, 277),
    "setxattr": (188, 5),
    "socket": (41, 198),
    "stat": (4, None),
    "statx": (332, 291),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "truncate": (76, 45),
    "umount2": (166, 39),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "unshare": (272, 97),
    "utime": (132, None),
    "utimensat": (280, 88),
    "utimes": (235, None),
}
IS_SUPPORTED = sys.platform == "linux" and platform.machine() in _MACHINES
AT_FDCWD = -100  # in place of a folder's descriptor: the working folder
_PR_SET_NO_NEW_PRIVS = 38
_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.syscall.restype = ctypes.c_long


def number_of(name: str) -> int | None:
    """Return the number of a system call, or None if this machine has no such call."""
    return _NUMBERS[name][_MACHINES.index(platform.machine())] if IS_SUPPORTED else None


def call(name: str, *arguments: Any) -> int:
    """Make a system call and return its result. Paths and texts are passed as C strings, and an error is raised."""
    if (number := number_of(name)) is None:
        raise OSError(f"{name} needs Linux on {' or '.join(_MACHINES)}")
    values = [os.fsencode(one) if isinstance(one, str | os.PathLike) else one for one in (number, *arguments)]
    result = _LIBC.syscall(*(ctypes.c_long(one) if isinstance(one, int) else one for one in values))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def give_up_new_privileges() -> None:
    """Make `sudo` and its like powerless. Only then may an ordinary user restrict a process."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
