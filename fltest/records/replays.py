"""What `fltest replay` makes again, and where the inputs of an app's failures are kept for it.

Messages may hold secrets and a client's data, so they stay in a folder of the user's own, and never beside a report.
"""

import os
import shutil
from pathlib import Path

from fltest._base.seeds import stable_hash
from fltest.records.findings import Stage
from fltest.records.stored import Record

FOCUS_VARIABLE = "FLTEST_REPLAY"  # holds the Focus, for all processes of the replay
INPUTS_FOLDER = "inputs"  # in the scratch folder
SECRETS_FILE = "secrets.json"
CRASHED = "crash"  # the cause of an error, under which its call is kept
MOST_KEPT = 10  # runs


class Focus(Record):
    """The failure that is replayed. `inputs` is None if the app is to run from its start."""

    cause: str
    round: int
    stage: Stage | None = None
    inputs: Path | None
    steps_in: bool = False  # pdb is to start at the first line of the failing code
    has_post_mortem: bool = False
    scratch: Path = Path()  # the replay's cell fills it in


def inputs_folder(run_id: str, base_dir: str) -> Path:
    """Return the folder that has what a run's last failures were given."""
    home = os.path.expanduser(os.environ.get("XDG_STATE_HOME") or "~/.local/state")  # noqa: PTH111  never raises
    return Path(home, "fltest", "replays", stable_hash([run_id, base_dir])).absolute()


def keep_inputs(source: Path, folder: Path) -> None:
    """Put `source`, if it is there, in the place of a run's folder. The oldest runs' folders go."""
    shutil.rmtree(folder, ignore_errors=True)
    if source.exists():
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        shutil.move(source, folder)
        os.utime(folder)
        for old in sorted(folder.parent.iterdir(), key=os.path.getmtime)[:-MOST_KEPT]:
            shutil.rmtree(old, ignore_errors=True)
