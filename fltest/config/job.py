"""What a cell is given."""

from fltest.config.spec import RunSpec
from fltest.records.stored import FORMAT_VERSION, Record


class Job(Record):
    """A cell's `spec.json`: all that it needs, so that it never reads the config."""

    format_version: int = FORMAT_VERSION
    spec: RunSpec
    data_dir: str
    audit: bool
    repeat: bool = False
