"""One check in each file, with the causes that it can find. A new file here is run on every subject.

A check of rounds sees each round as it ends. A check of clients runs afterwards, on the first rounds' calls, and may
ask the subject to make one of them again. See `_check.py`.
"""

import difflib
import importlib
import pkgutil
from functools import cache
from typing import TypeVar

from fltest._base.causes import CATALOGUE, Cause
from fltest._base.model import OneOf
from fltest.checks._check import ClientCheck, RoundCheck
from fltest.diagnosis.changes import declare_step_causes

Kind = TypeVar("Kind", RoundCheck, ClientCheck)


def _all_of(kind: type[Kind]) -> list[type[Kind]]:
    return sorted(
        (one for one in kind.__subclasses__() if one.__module__.startswith(__name__)), key=lambda one: one.order
    )


@cache
def known_causes() -> dict[str, Cause]:
    """Return the catalogue, with every cause in it that a check can find."""
    declare_step_causes()
    return CATALOGUE


def cause_named(text: str) -> Cause:
    """Return the cause that a user's text spells. Raises ValueError, with the closest name, if there is none."""
    if name := OneOf("cause", known_causes()).find(text.strip()):
        return CATALOGUE[name]
    close = difflib.get_close_matches(text.lower(), CATALOGUE, n=1)
    advice = f"did you mean '{close[0]}'?" if close else "`fltest explain` lists them"
    raise ValueError(f"unknown cause '{text}'; {advice}")


for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
ROUND_CHECKS, CLIENT_CHECKS = _all_of(RoundCheck), _all_of(ClientCheck)
