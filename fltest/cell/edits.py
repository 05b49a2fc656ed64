"""Making sure that the code that ran is the code that was fingerprinted."""

import functools
import os
import sys

from fltest.cell.environment import parts_used, source_files
from fltest.config.job import Job


@functools.cache
def files_of_part(part: str) -> list[str]:
    """Listed once in a warm process."""
    return source_files(part)


def edited_file(job: Job) -> str | None:
    """A file of the cell's fingerprint that has changed since it was taken."""
    if job.fingerprinted_at is None:
        return None
    own = (file for part in parts_used(job.spec.framework) for file in files_of_part(part))
    own = (file for file in own if not (job.in_conda and file.startswith(sys.prefix)))
    return next((file for file in (*job.user_files, *own) if _changed_since(file, job.fingerprinted_at)), None)


def _changed_since(file: str, moment: int) -> bool:
    try:
        return os.stat(file).st_ctime_ns > moment  # noqa: PTH116  thousands for each cell
    except FileNotFoundError:
        return True
