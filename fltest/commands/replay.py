"""`replay`: make an app's failing call or aggregation again, where a debugger can stop in it."""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from fltest.pipeline.replaying import Replay
from fltest.reporting.terminal import STYLES, make_console, say


def replay(arguments: Namespace) -> int:
    """Exit 1 if the failure is still there, and 0 if it is gone."""
    failure = Replay(Path(arguments.folder).expanduser(), arguments.cause)
    tell = partial(print, file=sys.stderr, flush=True)
    if failure.others and not arguments.cause:
        tell(f"the audit also has {', '.join(failure.others)}; name one to replay that")
    found = failure.run(tell, has_pdb=arguments.pdb, from_start=arguments.from_start)
    console, style = make_console(), STYLES["FAIL" if found.is_there else "PASS"]
    say(console, f"{failure.cause} is {'still there' if found.is_there else 'gone'}", style)
    for line in found.evidence.splitlines():
        say(console, f"    {line}")
    return int(found.is_there)
