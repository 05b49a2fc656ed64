"""What a cell is given."""

import json
from pathlib import Path

from fltest._base.files import write_atomically
from fltest.config.spec import RunSpec, detector_of
from fltest.records.cells import SPEC_FILE
from fltest.records.stored import FORMAT_VERSION, Record


class Job(Record):
    """A cell's `spec.json`: all that it needs, so that it never reads the config."""

    format_version: int = FORMAT_VERSION
    spec: RunSpec
    data_dir: str
    audit: bool
    repeat: bool = False
    keep_trace: bool = False
    is_replay: bool = False  # for `fltest replay`, which leaves the recorded inputs as they are
    is_cached: bool = True  # a later run may reuse its record, so it notes the files that it reads
    fingerprinted_at: int | None = None  # in nanoseconds since the epoch
    user_files: list[str] = []  # that entered the fingerprint
    in_conda: bool = False  # its environment is made after the fingerprint
    secrets_file: str | None = None  # holds the spec's secrets, away from the folders that users share

    @property
    def records_arrays(self) -> bool:
        """Without a reader for them, the trace holds only who trained."""
        return self.audit or self.keep_trace or detector_of(self.spec) is not None

    def save(self, folder: Path) -> None:
        """Write it into the cell's folder, and its secrets where only this user can read them."""
        if self.secrets_file:
            Path(self.secrets_file).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(Path(self.secrets_file), json.dumps(self.spec.secrets))
        write_atomically(folder / SPEC_FILE, self.model_dump_json(indent=1))

    @classmethod
    def with_secrets(cls, folder: Path) -> "Job":
        """Open the one in a cell's folder."""
        job = cls.model_validate_json((folder / SPEC_FILE).read_bytes())
        if job.secrets_file:
            secrets = tuple(map(tuple, json.loads(Path(job.secrets_file).read_bytes())))
            job.spec = job.spec.model_copy(update={"secrets": secrets})
        return job
