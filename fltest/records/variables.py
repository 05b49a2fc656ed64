"""The environment variables that a cell's code reads. Only digests are stored, since a variable may be a secret."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence

from fltest._base.seeds import stable_hash
from fltest.records.stored import Record

# These differ from shell to shell or from job to job, or FLTest sets them for each cell.
NO_SETTING = re.compile(
    r"_|PWD|OLDPWD|SHLVL|PATH|TMPDIR|TERM|COLUMNS|LINES|DISPLAY|WINDOWID|STY|CUBLAS_WORKSPACE_CONFIG"
    r"|(SSH|TMUX|TERM|XDG_SESSION|SLURM|CONDA|SNAKEMAKE|FLTEST|FLWR|RAY)(_.*)?|\w+_(NUM|MAXIMUM)_THREADS"
    r"|PYTHON(HASHSEED|PATH|SAFEPATH|DONTWRITEBYTECODE|USERBASE)|WANDB_(MODE|ERROR_REPORTING)|HF_HUB_DISABLE_TELEMETRY"
)


class Variables(Record):
    """`names` has a digest of each name, in capitals. One that ends in `_` stands for all that start with it."""

    names: Sequence[str]
    digest: str  # of those that were set, with their values

    @classmethod
    def of(cls, names: Iterable[str], environment: Mapping[str, str], earlier: "Variables | None") -> "Variables":
        """Describe these variables and the earlier ones, whether they are set or not."""
        digests = sorted({*(stable_hash(name.upper()) for name in names), *(earlier.names if earlier else ())})
        return cls(names=digests, digest=_digest(set(digests), environment))

    def are_still_in(self, environment: Mapping[str, str]) -> bool:
        """Whether each has the value that it had, or is still not set."""
        return self.digest == _digest(set(self.names), environment)


def _digest(names: set[str], environment: Mapping[str, str]) -> str:
    def is_named(name: str) -> bool:
        return any(stable_hash(name[: end.end()].upper()) in names for end in re.finditer("_|$", name))

    found = sorted(pair for pair in environment.items() if not NO_SETTING.fullmatch(pair[0]) and is_named(pair[0]))
    return _slow_digest(json.dumps(found)) if found else ""


@functools.cache
def _slow_digest(text: str) -> str:
    """It is slow to compute, so that it does not help to guess a password."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"fltest variables", 100_000).hex()[:16]
