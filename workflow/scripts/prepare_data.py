"""Prepares a dataset into the log's folder. The report quotes the log for each cell that is left without data."""

import sys
from pathlib import Path

from fltest._base.errors import FLTestError, plain_message
from fltest.pipeline.fingerprint import data_key
from fltest.records.data import seal_data
from fltest.tasks.prepare import prepare

name, source, log = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
try:
    prepare(name, source, log.parent)
    if data_key(name, source) != log.parent.name:
        raise FLTestError(f"{source} changed while the grid was running; run it again")
    seal_data(log.parent)
except (FLTestError, OSError) as error:
    log.write_text(plain_message(error), "utf-8")
    raise
