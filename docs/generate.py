"""Writes the manual's reference tables from the code. `make format` runs it, and a test sees that it has been run.

A page marks each such place with `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import yaml

from fltest.cli import _parser
from fltest.config.knobs import DEFAULTS, KNOBS, written
from fltest.config.schema import json_schema
from fltest.reporting.catalogue import listed
from fltest.testing.known import Known, known_findings

PAGES = sorted(Path(__file__).parent.glob("*.md"))
VERDICTS = {
    "bug": "The code gives a wrong result, or stops, on an input that it is meant to handle.",
    "hazard": "The code makes a simplification that suits most uses, and goes wrong on some models or settings.",
    "documented choice": "The result differs from FLTest's definition, and the framework itself describes that.",
    "unconfirmed bug": "It looks like a bug, but was seen only with part of the machine mocked.",
}


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    first, *others = (f"| {' | '.join(map(str, row))} |\n" for row in (heads, *rows))
    return first + "|---" * len(heads) + "|\n" + "".join(others)


def _causes() -> str:
    return _table(["Cause", "What it means"], ([f"`{one}`", one.means] for one in listed()))


def _knobs() -> str:
    def row(key: str) -> list[str]:
        default = yaml.safe_dump([written(DEFAULTS[key])], default_flow_style=True).strip()[1:-1]
        return [f"`{key}`" + " *" * KNOBS[key].fuzz, f"`{default}`", properties[key]["description"]]

    properties = json_schema()["properties"]
    return _table(["Key", "Default", "Meaning"], map(row, KNOBS))


def _subcommands() -> dict[str, argparse.ArgumentParser]:
    return next(one.choices for one in _parser()._actions if isinstance(one, argparse._SubParsersAction))


def _commands() -> str:
    def usage(name: str, parser: argparse.ArgumentParser) -> str:
        given = [one for one in parser._actions if not one.option_strings]
        return " ".join([name, *(("[{}]" if one.nargs == "?" else "{}").format(one.dest.upper()) for one in given)])

    rows = ([f"`fltest {usage(name, one)}`", one.description] for name, one in _subcommands().items())
    return _table(["Command", "What it does"], rows)


def _flags() -> str:
    commands = defaultdict(list)
    for name, parser in _subcommands().items():
        for flag in (one for one in parser._actions if one.option_strings and one.dest != "help"):
            commands[", ".join(f"`{word}`" for word in flag.option_strings), flag.help].append(name)
    rows = sorted(([flag, ", ".join(names), text] for (flag, text), names in commands.items()), key=lambda row: row[1])
    return _table(["Flag", "Of", "Meaning"], rows)


def _by_root_cause(verdict: str) -> list[list[Known]]:
    found = defaultdict(list)
    for one in known_findings().values():
        found[one.root_cause.id] += [one] * (one.root_cause.verdict == verdict)
    return list(filter(None, found.values()))


def _verdicts() -> str:
    def row(verdict: str) -> list[object]:
        causes, link = _by_root_cause(verdict), f"[{verdict.capitalize()}s](#{verdict.replace(' ', '-')}s)"
        return [link, VERDICTS[verdict], len(causes), sum(map(len, causes))]

    return _table(["Verdict", "Meaning", "Root causes", "Findings"], map(row, VERDICTS))


def _findings(verdict: str) -> str:
    by_release: dict[str, str] = defaultdict(str)
    for findings in _by_root_cause(verdict):
        cause = findings[0].root_cause
        places = "; ".join("`{}`, `{}`".format(*place.split(":")) for place in cause.code)
        lines = [f"- **{cause.summary}** {cause.documented}".strip(), f"  Code: {places}."]
        lines += [f"  - `{one.id}`{' †' * bool(one.preview)} ({one.where}). {one.effect}" for one in findings]
        by_release[findings[0].release] += "\n".join(lines) + "\n"
    return "\n".join(f"### {release}\n\n{text}" for release, text in by_release.items())


TABLES: dict[str, Callable[[], str]] = {
    **{make.__name__[1:]: make for make in (_causes, _knobs, _commands, _flags, _verdicts)},
    **{f"{verdict}s": partial(_findings, verdict) for verdict in VERDICTS},
}


def filled(page: str) -> str:
    """Return a page's text with each generated place as the code now gives it."""
    place = r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end -->)"
    return re.sub(place, lambda found: f"{found[1]}\n{TABLES[found[2]]()}\n{found[3]}", page, flags=re.DOTALL)


if __name__ == "__main__":
    for file in PAGES:
        file.write_text(filled(file.read_text("utf-8")), "utf-8")
