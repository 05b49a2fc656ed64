"""Every reach into Snakemake's own objects, where its settings do not go far enough."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import psutil

from fltest._base.errors import FLTestError


def config_arguments(workflow: Any) -> tuple[list[Path], dict[str, Any]]:
    """The files of `--configfile`, and the values of `--config`."""
    return list(workflow.config_settings.configfiles), dict(workflow.config_settings.config)


def uses_conda(workflow: Any) -> bool:
    """Whether `--sdm conda` was given."""
    return any(method.name == "CONDA" for method in workflow.deployment_settings.deployment_method)


def is_forced(workflow: Any, rule: str, output: str) -> bool:
    """Whether `--force`, `--forcerun` or `--forceall` names the job."""
    return workflow.get_rule(rule) in workflow.dag.forcerules or output in workflow.dag.forcefiles


def training_jobs(workflow: Any) -> list[tuple[str, bool, bool]]:
    """For each: the cell's name, whether it is a repeat, and whether it has to run."""
    dag = workflow.dag
    jobs = (job for job in dag.jobs if job.rule.name in ("train", "repeat"))
    return [(job.wildcards.cell, job.rule.name == "repeat", dag.needrun(job)) for job in jobs]


def report_kinds(workflow: Any) -> set[str]:
    """The checks in the DAG."""
    return {job.wildcards.kind for job in workflow.dag.jobs if job.rule.name == "check"}


def runs_jobs(workflow: Any) -> bool:
    """False for a dry run, and for commands such as `--dag` that only look."""
    return workflow.executor_plugin is not None and not workflow.dryrun


def remove_stale_lock(workflow: Any) -> None:
    """As `snakemake --unlock`, which also removes the folder that the coming lock needs."""
    workflow.persistence.cleanup_locks()
    Path(workflow.persistence.path, "locks").mkdir()


def adjust(workflow: Any) -> None:
    """Settings that depend on the executor or the machine, and so cannot stand in a profile."""
    if workflow.non_local_exec:
        if re.search(r"""[\s'"`$&;()<>|\\]""", sys.executable):
            raise FLTestError(
                f"Snakemake cannot start cluster jobs with {sys.executable}, as it does not quote that path; "
                "use an environment whose path has no space, quote or bracket"
            )
        # Each job would open the config again, and fail on an edit in progress.
        workflow.config_settings.configfiles = []
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Ray's start times out on a crowded machine, whatever --cores says. `--resources` overrides both.
    for name, limit in {"simulators": cores, "mem_mb": int(0.8 * psutil.virtual_memory().total / 2**20)}.items():
        if name not in workflow.global_resources:
            workflow.register_resource(name, limit)
    # The limiter protects cluster schedulers. Here it only adds a timer, and a wake-up, for every job.
    workflow.scheduling_settings.max_jobs_per_timespan = None
