import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import FIXTURES, TINY, edited_copy, specs_of
from hypothesis import settings

from fltest.cell.sandbox import ENVIRONMENT
from fltest.config.data import has_dataset, source_of
from fltest.config.job import Job
from fltest.data.loading import data_key
from fltest.data.prepare import prepare
from fltest.data.source import Source
from fltest.pipeline.interpreter import interpreter_of
from fltest.pipeline.launcher import Launcher, _worth_preloading
from fltest.records.cells import FAILURE_FILE, METRICS_FILE, SPEC_FILE, read_cell

MINI = {"dataset": "fashion_mnist_mini"}
SMALL_IMAGES = {"image_size": 16}  # the least for LeNet, and a quarter of the MLP's weights

os.environ.update(ENVIRONMENT)
gc.set_threshold(50_000)  # each search goes through all that torch has made
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def mini(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mini")
    prepare(Source(**MINI), folder)
    return folder


class Cells:
    """Real cells, started as the workflow starts them, without the seconds that Snakemake takes."""

    def __init__(self, data, root):
        self.data, self.root = data, root
        self._launchers = {}

    def launcher_for(self, spec):
        """Each kind of cell has a warm process with only what it needs, started when it is first asked for."""
        kind = frozenset(_worth_preloading(spec)) if spec.app else interpreter_of(spec)
        if kind not in self._launchers:
            runs = [{"framework": name, "engine": "inprocess"} for name in ("flwr", "flwr_legacy", "nvflare")]
            self._launchers[kind] = Launcher()
            self._launchers[kind].warm_up(specs_of(strategy="fedavgm", runs=runs) if kind == sys.executable else [spec])
        return self._launchers[kind]

    def run(self, folder):
        return self.launcher_for(Job.with_secrets(folder).spec).run(folder)

    def lay_out(self, spec, audit=True, keep_trace=False):
        folder = Path(tempfile.mkdtemp(dir=self.root))
        data = self.data
        if (
            has_dataset(spec)
            and source_of(spec).model_dump(exclude={"base_dir", "cache"}, exclude_defaults=True) != MINI
        ):
            data = self.root / data_key(source_of(spec))
            if not data.exists():
                prepare(source_of(spec), data)
        # An app runs as under `fltest audit`, where nothing notes the files that it reads.
        job = Job(spec=spec, data_dir=str(data), audit=audit, keep_trace=keep_trace, is_cached=not spec.app)
        (folder / SPEC_FILE).write_text(job.model_dump_json())
        return folder

    def of_spec(self, spec, audit=True, keep_trace=False):
        self.folder = folder = self.lay_out(spec, audit, keep_trace)
        return read_cell(folder / (FAILURE_FILE if self.run(folder) else METRICS_FILE))

    def __call__(self, framework="reference", audit=True, folder=FIXTURES, keep_trace=False, **keys):
        small = {} if ":" in keys.get("model_name", "") else SMALL_IMAGES
        (spec,) = specs_of(folder, **{**TINY, **small, "runs": [framework], **keys})
        return self.of_spec(spec, audit, keep_trace)


@pytest.fixture(scope="session")
def cell(mini, tmp_path_factory):
    return Cells(mini, tmp_path_factory.mktemp("cells"))


@pytest.fixture
def app(cell, tmp_path):
    """Runs a copy of an app as a cell, with each `file: {old: new}` of `edits` made in it."""

    def run(source, edits=None, **keys):
        folder = edited_copy(source, tmp_path / "my app", edits or {})
        (spec,) = specs_of(tmp_path, runs=[{"app": folder.name, "timeout": 300, **keys}])
        return cell.of_spec(spec)

    return run
