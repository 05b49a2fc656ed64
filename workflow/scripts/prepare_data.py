import sys
from pathlib import Path

from fltest.tasks.prepare import prepare_or_explain

name, source, error_log = sys.argv[1:]
prepare_or_explain(name, Path(source), Path(error_log))
