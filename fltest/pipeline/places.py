"""Where the workflow's own files lie."""

from pathlib import Path

from fltest.config.backends import backends
from fltest.config.spec import RunSpec

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the workflow inside the package; a checkout has it at the top.
WORKFLOW = _PACKAGE / "_workflow" if (_PACKAGE / "_workflow").is_dir() else _PACKAGE.parent
DEFAULT_CONFIG = WORKFLOW / "config" / "config.yaml"


def conda_file(spec: RunSpec) -> Path | None:
    """The one named after the cell's adapter. A user's own interpreter, app or backend has none."""
    if spec.python or spec.app or spec.framework not in backends():
        return None
    package, _, module = backends()[spec.framework].run.partition(".frameworks.")
    return WORKFLOW / "envs" / f"{module.partition('.')[0]}.yaml" if package == "fltest" else None
