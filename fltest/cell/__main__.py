"""`python -m fltest.cell FOLDER` runs the cell whose spec.json is there. `--probe` describes this environment."""

import argparse
import json
import sys
from pathlib import Path

from fltest._base.importing import importing

with importing():
    from fltest.cell.environment import SHARED, describe_environment
    from fltest.cell.replay import replay_cell
    from fltest.cell.run import run_cell
    from fltest.config.backends import backends

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m fltest.cell")
    parser.add_argument("folder", nargs="?", type=Path, default=Path())
    parser.add_argument("--probe", action="store_true")
    parser.add_argument("--lifeline", action="store_true", help="stop when standard input closes")
    parser.add_argument("--replay", action="store_true", help="run an app in the foreground, up to its failure")
    arguments = parser.parse_args()
    if arguments.probe:
        print(json.dumps(describe_environment([SHARED, *backends()])))
    elif arguments.replay:
        sys.exit(replay_cell(arguments.folder))
    else:
        sys.exit(run_cell(arguments.folder, sys.stdin if arguments.lifeline else None))
