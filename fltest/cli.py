"""The `fltest` command's arguments and exit status. Commands are imported only once one is chosen."""

import argparse
import importlib
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from fltest._base.errors import CANNOT_RUN, INTERRUPTED, FLTestError, plain_message
from fltest._base.importing import importing
from fltest._base.secrets import masked, secrets_in


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a whole number of 1 or more, not '{text}'")
    return int(text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(masked(message))  # it quotes the words that it does not know


class _Version(argparse.Action):
    """It looks the versions up only when it is asked, as that would slow every command."""

    def __call__(self, parser: argparse.ArgumentParser, *given: object, **options: object) -> None:
        print(importlib.import_module("fltest.commands.version").versions())
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _Parser(
        prog="fltest",
        description="Find bugs in federated-learning frameworks and in the code written on them.",
        epilog="Exit status: 0 when all pass, 1 when a cell or a check fails or a check judged nothing, "
        "2 when nothing could run.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the versions of FLTest and the frameworks")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    config = argparse.ArgumentParser(add_help=False)
    config.add_argument("config", help="a YAML or JSON file")
    verbose = argparse.ArgumentParser(add_help=False)
    verbose.add_argument("-v", "--verbose", action="store_true", help="show all that is otherwise left out")
    training = argparse.ArgumentParser(add_help=False, parents=[verbose])
    training.add_argument("--cores", type=_positive, help="cells at a time (default: one for each core)")
    output = argparse.ArgumentParser(add_help=False)
    output.add_argument("-o", "--output", default="reports", help="the folder for reports (default: reports)")
    caching = argparse.ArgumentParser(add_help=False, parents=[training, output])
    caching.add_argument("--fresh", action="store_true", help="train again, ignoring cached cells")
    caching.add_argument("--profile", help="a Snakemake profile: `slurm`, or any other by name or folder")
    reporting = argparse.ArgumentParser(add_help=False, parents=[config, caching])
    reporting.add_argument(
        "--only",
        nargs="+",
        default=(),
        metavar="RUN_ID",
        help="the runs with these ids alone; their reports end in _only",
    )
    strict = argparse.ArgumentParser(add_help=False)
    strict.add_argument("--strict", action="store_true", help="exit 1 also for any inconclusive outcome")
    checking = argparse.ArgumentParser(add_help=False, parents=[reporting, strict])
    checking.add_argument("--keep-trace", action="store_true", help="keep each cell's whole trace, for `fltest audit`")

    def add(name: str, handler: str, text: str, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text, parents=parents)
        command.set_defaults(handler=handler, words=None)
        return command

    add("diff", "check:check", "train, audit, and compare the frameworks", checking)
    add("run", "check:check", "train and audit", checking)
    add("metamorphic", "check:check", "check the config's metamorphic relations", checking)
    audit = add(
        "audit", "audit:audit", "test an app, a job or a trace as it is, or the script after `--`", output, strict
    )
    audit.usage = "fltest audit [options] FOLDER\n       fltest audit [options] -- python SCRIPT [its arguments]"
    audit.add_argument(
        "folder", nargs="?", help="an app's folder, a script, or a trace (default: ., if it has [tool.fltest])"
    )
    audit.add_argument("--client", help="the command of each client program; {i} is its number, from 0")
    audit.add_argument(
        "--node-config", action="append", help="as in 'table=north.csv'; once for each node, or once for all with {i}"
    )
    audit.add_argument(
        "--strategy",
        help="a name, '{name: …, params: {…}}' or my_formula.py:Mine (default: the app's or the trace's own)",
    )
    audit.add_argument("--epsilon", help="the ε that the whole run is said to give; a larger one fails")
    audit.add_argument("--delta", help="the δ of that (default: the app's own, or 1e-5)")
    audit.add_argument("--nodes", type=_positive, help="clients (default: the app's own number, or 2)")
    audit.add_argument("--rounds", type=_positive, help="default: the app's own number")
    audit.add_argument("--run-config", action="append", help="the app's own settings, as in 'lr=0.1 epochs=2'")
    audit.add_argument("--python", help="the interpreter of the app's own environment")
    audit.add_argument("--seed", help="of the global random generators (default: 786)")
    audit.add_argument("--delays", help="how much the nodes' speeds differ, for a server that pulls (default: 0.5)")
    audit.add_argument("--timeout", help="seconds after which the app is stopped and fails (default: 7200)")
    audit.add_argument("--keep-trace", action="store_true", help="keep the app's whole trace")
    replay = add("replay", "replay:replay", "run an app's failing call or aggregation again, for a debugger")
    replay.add_argument("folder", help="the audit's folder, as a failure prints it")
    replay.add_argument("cause", nargs="?", help="the failure's cause, or `crash` (default: the first)")
    replay.add_argument("--pdb", action="store_true", help="stop at the failing code's first line, or at its error")
    replay.add_argument("--from-start", action="store_true", help="make all earlier calls too, and use no recorded one")
    hunt = add("hunt", "hunt:hunt", "fuzz strategies with synthetic rounds, and write reproducers", caching, strict)
    hunt.add_argument("--framework", action="append", help="may be repeated (default: every installed backend)")
    hunt.add_argument(
        "--strategy",
        action="append",
        help="a name, '{name: …, params: {…}}' or my_formula.py:Mine; may be repeated (default: each backend's own)",
    )
    hunt.add_argument("--implementation", help="my_strategy.py:Mine, hunted against --strategy or else the laws")
    hunt.add_argument("--rounds", type=_positive, help="for each strategy (default: 150, or 270 if it has state)")
    hunt.add_argument("--seed", default="786", help="default: 786")
    hunt.add_argument("--name", default="hunt", help="names the reports (default: hunt)")
    shrink = add(
        "shrink", "shrink:shrink", "reduce each distinct failure to a minimal config and a reproducer", reporting
    )
    shrink.add_argument("--budget", type=_positive, default=120, help="candidates for each failure (default: 120)")
    add("plan", "inspect:plan", "show the grid and what is cached; trains nothing", config, verbose)
    pitfalls = add("pitfalls", "inspect:pitfalls", "say what the experiment cannot show; trains nothing", config)
    pitfalls.add_argument("--strict", action="store_true", help="exit 1 if there is any")
    add("selftest", "selftest:selftest", "plant faults in Flower and NVFlare, and show what catches them", training)
    install = add("install", "install:install", "make an environment for a framework, or for another release of one")
    install.add_argument("framework", nargs="+", help="appfl, pfl, fluke, or a release such as flwr==1.12.0")
    install.add_argument("--fresh", action="store_true", help="make it again")
    explain = add("explain", "inspect:explain", "say what a cause means, why it matters and how to fix it")
    explain.add_argument("cause", nargs="?", help="as a report names it (default: list them all)")
    add("list", "inspect:catalog", "list backends, strategies, datasets, models, attacks and defenses")
    init = add("init", "init:init", "gate the app in this folder in CI, or else write a config to start from")
    init.usage = "fltest init [CONFIG]\n       fltest init -- python SCRIPT [its arguments]"
    init.add_argument("config", nargs="?", help="write a config under this name (default: fltest.yaml)")
    add("schema", "inspect:schema", "print the config's JSON Schema, for editors")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    words = sys.argv[1:] if argv is None else argv
    secrets = [secret for text in (*words, shlex.join(words)) for secret in secrets_in(text)]
    # After `--`, one word is still a folder whose name may begin with a dash.
    end = words.index("--") if {"audit", "init"} & set(words[:1]) and "--" in words[:-2] else len(words)
    arguments = _parser().parse_args(words[:end])
    arguments.script = words[end + 1 :]
    arguments.words = shlex.join(["fltest", *(masked(word, secrets) for word in words)])
    module, _, function = arguments.handler.partition(":")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with importing():
            handler = getattr(importlib.import_module(f"fltest.commands.{module}"), function)
        return handler(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # as in `fltest schema | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CANNOT_RUN
    except (FLTestError, OSError) as error:
        print(masked(plain_message(error), secrets), file=sys.stderr)
        return CANNOT_RUN
