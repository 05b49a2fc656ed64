"""What can befall a cell whatever its settings are. Its record names one as its `mishap`."""

import re

from fltest._base.causes import Cause

_NO_RESULT = "The cell has no result. That says nothing against the code under test."

TIMED_OUT = Cause(
    "timed_out", "The cell was stopped at its time limit.", _NO_RESULT, "Raise `timeout`, unless a client hangs."
)
OUT_OF_MEMORY = Cause(
    "out_of_memory",
    "The machine ran out of memory.",
    _NO_RESULT,
    "Free memory, or run fewer cells at once with --cores.",
)
DISK_FULL = Cause("disk_full", "A file could not be written.", _NO_RESULT, "Free space on that disk, or set TMPDIR.")
FILES_EDITED = Cause(
    "files_edited",
    "A file of the cell's was edited while it ran.",
    _NO_RESULT,
    "Leave the files as they are until the grid has finished.",
)
JOB_LOST = Cause(
    "job_lost",
    "The cell's job ended without a record.",
    _NO_RESULT,
    "Read Snakemake's log in results/logs, and on a cluster the job's.",
)
# The system and the libraries report these from other processes, as text alone.
_SYSTEMS_WORDS = {r"No space left|quota exceeded": DISK_FULL, r"MemoryError|out of memory": OUT_OF_MEMORY}


def mishap_in(error: str | None) -> Cause | None:
    """Return the mishap that an error of the system's or of a library's names, if any."""
    return next((cause for words, cause in _SYSTEMS_WORDS.items() if re.search(words, error or "")), None)
