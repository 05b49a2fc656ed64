import base64
import gzip
import io
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml
from rich.console import Console

from fltest.config.environments import version_of
from fltest.config.labels import Labeller
from fltest.config.loading import config_from_data
from fltest.config.spec import aggregation_source, effective_settings
from fltest.core.orchestrator import expand_run_specs
from fltest.judging.outcomes import audit_outcomes
from fltest.records.findings import Audit
from fltest.records.reports import Report, RunResult, summarise
from fltest.reporting.overview import Overview
from fltest.reporting.terminal import print_overview
from fltest.strategies import STRATEGIES
from fltest.testing.differential import cross_framework
from fltest.testing.privacy import privacy_verdicts

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "config" / "examples"
FIXTURES = ROOT / "tests" / "fixtures"
FLOWER_APP, NVFLARE_JOB = EXAMPLES / "apps" / "flower_app", EXAMPLES / "apps" / "nvflare_job"
NUMPY_APP, LEGACY_APP = FIXTURES / "apps" / "numpy_app", FIXTURES / "apps" / "legacy_app"
BIN = Path(sys.executable).parent
APART = ("appfl", "pfl", "fluke")
IN_ROUNDS = [name for name, one in STRATEGIES.items() if one.timing == "rounds"]
TINY = {
    "dataset": "fashion_mnist_mini",
    "data_distribution": "dirichlet",
    "model_name": "MLP",
    "num_clients": 3,
    "num_rounds": 2,
    "client_lr": 0.05,
    "max_test_data_size": 128,
    "engine": "inprocess",
}


def config_of(folder=FIXTURES, **keys):
    return config_from_data(keys, Path(folder, "test.yaml"))


def specs_of(folder=FIXTURES, **keys):
    return expand_run_specs(config_of(folder, **keys))


def write_config(folder, file="test.yaml", **keys):
    (folder / file).write_text(yaml.safe_dump({"name": "test", **TINY, **keys}))
    return file


def edited_copy(source, folder, edits):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for name, changes in edits.items():
        (file,) = folder.rglob(name)
        text = file.read_text()
        for old, new in changes.items():
            assert old in text, old
            text = text.replace(old, new)
        file.write_text(text)
    return folder


def checks(record):
    return [*record.audit.checks, *privacy_verdicts(record)]


def failures(record):
    """The causes of an app's cell: its rounds', then its checks'."""
    assert record.error is None, record.error
    causes = [finding.cause for finding in record.audit.findings] + [check.cause for check in checks(record)]
    return list(dict.fromkeys(filter(None, causes)))


def unjudged(record):
    return [*record.audit.inconclusive, *(check.name for check in checks(record) if check.status == "INCONCLUSIVE")]


def remarks(record):
    """All that a user is told of an app's cell."""
    audit = record.audit
    texts = [text for check in checks(record) for text in (check.message, check.warning)]
    return "\n".join(
        filter(
            None,
            [
                *(one.message for one in audit.findings),
                *texts,
                *audit.notes,
                *audit.warnings,
                *(one.why for one in audit.unchecked),
            ],
        )
    )


def command(folder, *words, program="fltest", env=None, typed=""):
    return subprocess.run(
        [BIN / program, *map(str, words)],
        cwd=folder,
        env={**os.environ, **(env or {})},
        input=typed,
        capture_output=True,
        text=True,
        timeout=500,
    )


def snakemake(folder, *words, **options):
    return command(folder, "--snakefile", ROOT / "Snakefile", *words, program="snakemake", **options)


def made_up_run(accuracy=0.9, framework="reference", name=None, finding=None, error=None, digests=None, **knobs):
    """A record for the checks and reports, which are functions of records."""
    (spec,) = specs_of(**{"num_rounds": 2, **knobs}, runs=[{"framework": framework, "name": name}])
    history = {
        round: {"accuracy": accuracy, "loss": 1 / round, "weights_digest": mark}
        for round, mark in enumerate(digests or ["a"] * spec.num_rounds, start=1)
    }
    ratios = dict.fromkeys(history, 5e4 if finding else 0.2)
    return RunResult(
        run_id=spec.run_id,
        run_name=spec.run_name,
        framework=spec.framework,
        logical_key=spec.logical_key,
        engine=spec.engine,
        aggregation=aggregation_source(spec),
        num_classes=10,
        folder=f"results/cells/{spec.run_id}-0",
        status="failed" if error else "success",
        error=error,
        duration_seconds=1,
        params=effective_settings(spec),
        final={} if error else history[spec.num_rounds],
        history={} if error else history,
        audit=Audit(finding=finding, error_over_bound=ratios),
    )


def audited(runs):
    return audit_outcomes(runs, Labeller(run.params for run in runs))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return value


def processes_under(*folders):
    """Live processes that work in one of the folders, or did until it was deleted."""
    return [
        process
        for process in psutil.process_iter(["cwd", "status"])
        if (process.info["cwd"] or "").startswith(tuple(map(str, folders))) and process.info["status"] != "zombie"
    ]


def case(framework, *values, slow=False):
    """A test's parameters, skipped unless `fltest install` has made the framework's environment, if it needs one."""
    is_missing = framework in APART and not version_of(framework)
    skip = pytest.mark.skipif(is_missing, reason=f"needs: fltest install {framework}")
    # One worker takes all such tests, since each worker would have to import that framework.
    together = [pytest.mark.xdist_group(framework)] * (framework in APART)
    return pytest.param(*values, marks=[skip, *together, *[pytest.mark.slow] * slow])


def assert_passes(record):
    assert (record.error, record.stopped, record.audit.findings, record.audit.inconclusive) == (None, None, [], {}), (
        record
    )
    assert list(record.audit.error_over_bound) == list(record.history)


def sums(record):
    return [metrics["gm_weight_sum"] for metrics in record.history.values()]


def overview_of(runs, *more):
    outcomes = [*cross_framework(runs), *audited(runs), *more]
    facts = {"title": "t", "timestamp": "2026-01-01", "kind": "differential", "experiment": "0"}
    return Overview([Report(**facts, summary=summarise(outcomes), outcomes=outcomes, runs=runs)])


def terminal(overview):
    console = Console(file=io.StringIO(), width=200)
    print_overview(console, overview)
    return console.file.getvalue()


def data_of(page):
    return gzip.decompress(base64.b64decode(re.search(r'id="data">(.*?)<', page)[1])).decode()
