"""What a cell is given."""

from fltest.config.spec import RunSpec, detector_of
from fltest.records.stored import FORMAT_VERSION, Record


class Job(Record):
    """A cell's `spec.json`: all that it needs, so that it never reads the config."""

    format_version: int = FORMAT_VERSION
    spec: RunSpec
    data_dir: str
    audit: bool
    repeat: bool = False
    keep_trace: bool = False
    fingerprinted_at: int | None = None  # in nanoseconds since the epoch
    user_files: list[str] = []  # that entered the fingerprint
    in_conda: bool = False  # its environment is made after the fingerprint

    @property
    def records_arrays(self) -> bool:
        """Without a reader for them, the trace holds only who trained."""
        return self.audit or self.keep_trace or detector_of(self.spec) is not None
