"""Filters on system calls (seccomp), which a process and all its descendants keep for good."""

import ctypes
import os
import platform
import struct
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from fltest.isolation import kernel

ALLOW, NOTIFY, FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000  # FAIL is added to an errno
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in what a filter is shown of a call
_SET_FILTER, _ALL_THREADS, _NEW_LISTENER, _ONLY_KILL_INTERRUPTS = 1, 1, 8, 32


class Rule(NamedTuple):
    """What happens at one system call. A rule may be limited by one argument, as a pair of its place and a value."""

    call: str
    action: int
    unless_equal: tuple[int, int] | None = None
    unless_any_bit: tuple[int, int] | None = None
    if_any_bit: tuple[int, int] | None = None


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _program(rules: Iterable[Rule]) -> bytes:
    allow = _step(_RETURN, ALLOW)
    steps = [_step(_LOAD, _ARCHITECTURE), _step(_IF_EQUAL, _ARCHITECTURES.get(platform.machine(), 0), 1), allow]
    steps.append(_step(_LOAD, _NUMBER))
    for rule in rules:
        body = [_step(_RETURN, rule.action)]
        if limit := rule.unless_equal or rule.unless_any_bit or rule.if_any_bit:
            skips = (0, 1) if rule.if_any_bit else (1, 0)
            test = _step(_IF_EQUAL if rule.unless_equal else _IF_ANY_BIT, limit[1], *skips)
            body = [_step(_LOAD, _ARGUMENTS + 8 * limit[0]), test, *body, allow]
        if (number := kernel.number_of(rule.call)) is not None:
            steps += [_step(_IF_EQUAL, number, 0, len(body)), *body]
    return b"".join([*steps, allow])


def _install(rules: Iterable[Rule], flags: int) -> int:
    program = _program(rules)
    steps = ctypes.create_string_buffer(program)
    kernel.give_up_new_privileges()
    return kernel.call("seccomp", _SET_FILTER, flags, struct.pack("HP", len(program) // 8, ctypes.addressof(steps)))


def restrict(rules: Iterable[Rule]) -> None:
    """Put every thread of this process under the rules."""
    if thread := _install(rules, _ALL_THREADS):
        raise OSError(f"thread {thread} of process {os.getpid()} has a seccomp filter of its own")


def listen(rules: Sequence[Rule]) -> int:
    """Put this thread under the rules, and return the descriptor on which the calls that NOTIFY wait for an answer."""
    with suppress(OSError):  # from Linux 5.19
        return _install(rules, _NEW_LISTENER | _ONLY_KILL_INTERRUPTS)
    return _install(rules, _NEW_LISTENER)
