import os
import sys
from functools import partial
from pathlib import Path

from fltest.data.catalog import ARRAYS
from fltest.records.reports import PAGES
from fltest.records.data import CHECKSUMS_FILE, data_is_intact
from fltest.pipeline.places import conda_file
from fltest.pipeline.scheduler import uses_conda
from fltest.pipeline.session import Session
from fltest.pipeline.targets import REQUESTED, STARTED

# Reads and checks the config itself: Snakemake's `configfile:` would merge the default under the user's.
session = Session(workflow)
targets, trainer, reporter = session.targets, session.trainer, session.reporter
REPORT = targets.report_stem  # such as reports/my_config


wildcard_constraints:
    cell="[0-9a-f]+-[0-9a-f]+",
    dataset="[^/]+",
    kind="run|differential|determinism|metamorphic|hunt",


def requested_files(wildcards):
    """The config's reports and pages, or only cells when a command such as `shrink` asks for those."""
    return targets.only_cells() or [*json_reports(wildcards), *map(targets.page, PAGES)]


def json_reports(wildcards):
    return [f"{REPORT}_{kind}.json" for kind in targets.kinds()]


def metamorphic_report(wildcards):
    targets.require_relations()
    return f"{REPORT}_metamorphic.json"


def cells_of_report(wildcards):
    """results/cells/<cell>/metrics.json of each, and results/repeats/… for determinism."""
    return targets.cells_of_report(wildcards.kind)


def prepared_data(wildcards, *, repeat=False):
    """The file that is written last. A cached cell has no input, or new data would train it again."""
    cell = targets.cell_to_train(wildcards.cell, repeat=repeat)
    return f"results/data/{cell.data_key}/{CHECKSUMS_FILE}" if cell and cell.data_key else []


# `start` always runs, so what takes its output runs too: also where a file is there, but damaged or out of date.
def start_unless_cached(wildcards, *, repeat=False):
    return STARTED if targets.cell_to_train(wildcards.cell, repeat=repeat) else []


def start_unless_report_is_current(wildcards):
    return [] if targets.has_current_report(wildcards.kind) else STARTED


def start_unless_pages_exist(wildcards):
    return [] if targets.has_pages() else STARTED


def request_unless_data_is_intact(wildcards):
    """A newer input, so that damaged arrays are made again. Asked only when a cell is about to read them."""
    if not workflow.is_main_process or data_is_intact(Path("results/data", wildcards.dataset)):
        return []
    return this_request(wildcards)


def cell_resource(name):
    """What the cell's spec and its backend's descriptor ask for."""
    return lambda wildcards: targets.resources(wildcards.cell)[name]


def conda_file_of_cell(wildcards):
    """envs/<backend>.yaml, under `--sdm conda`."""
    file = uses_conda(workflow) and conda_file(targets.spec(wildcards.cell))
    return str(file) if file else None


def this_request(wildcards):
    """Written anew by each invocation, so `start` always runs."""
    targets.begin()
    return REQUESTED
