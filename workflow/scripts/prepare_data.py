"""Prepares a dataset into the log's folder. The report quotes the log for each cell that is left without data."""

import sys
from pathlib import Path

from fltest._base.errors import FLTestError, plain_message
from fltest.data.loading import data_key
from fltest.data.prepare import prepare
from fltest.data.source import Source
from fltest.records.data import seal_data

source, log = Source.model_validate_json(sys.argv[1]), Path(sys.argv[2])
try:
    prepare(source, log.parent)
    if data_key(source) != log.parent.name:
        raise FLTestError(f"{source.dataset} changed while the grid was running; run it again")
    seal_data(log.parent)
except (FLTestError, OSError) as error:
    log.write_text(plain_message(error), "utf-8")
    raise
