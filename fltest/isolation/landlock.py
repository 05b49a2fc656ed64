"""Landlock, with which any process can give up its right to write outside some folders."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path

from fltest.isolation import kernel

SHARED_MEMORY = Path("/dev/shm")  # where semaphores and a DataLoader's batches are made
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_ENTRIES = 0b11_1111_1111_0000  # removing, making and moving each kind of file
_ASK_VERSION, _PATH_BENEATH = 1, 1


def forbid_writes(but_in: Iterable[Path]) -> None:
    """Let this thread and its descendants write only in those folders, in shared memory, and to devices."""
    version = kernel.call("landlock_create_ruleset", None, 0, _ASK_VERSION)
    if version < 2:
        raise OSError("Landlock before Linux 5.19 lets no file move from one folder to another")
    content = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    rules = kernel.call("landlock_create_ruleset", struct.pack("Q", content | _ENTRIES), 8, 0)
    allowed = dict.fromkeys([*but_in, SHARED_MEMORY], content | _ENTRIES)
    for folder, rights in (allowed | dict.fromkeys([Path("/dev"), Path("/proc")], content)).items():
        if folder.is_dir():
            place = os.open(folder, os.O_PATH)
            kernel.call("landlock_add_rule", rules, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
            os.close(place)
    kernel.give_up_new_privileges()
    kernel.call("landlock_restrict_self", rules, 0)
    os.close(rules)
