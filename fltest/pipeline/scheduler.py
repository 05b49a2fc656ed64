"""Every reach into Snakemake's own objects, where its settings do not go far enough."""

import os
import re
import sys
from pathlib import Path
from typing import Any

import psutil
from snakemake.logging import logger
from snakemake.settings.enums import Quietness

from fltest._base.errors import FLTestError


def config_arguments(workflow: Any) -> tuple[list[Path], dict[str, Any]]:
    """The files of `--configfile`, and the values of `--config`."""
    return list(workflow.config_settings.configfiles), dict(workflow.config_settings.config)


def is_forced(workflow: Any) -> bool:
    settings = workflow.dag_settings
    return bool(settings.forceall or settings.forcetargets or settings.forcerun)


def training_jobs(workflow: Any) -> list[tuple[str, bool, bool]]:
    """For each: the cell's name, whether it is a repeat, and whether it has to run."""
    dag = workflow.dag
    jobs = (job for job in dag.jobs if job.rule.name in ("train", "repeat"))
    return [(job.wildcards.cell, job.rule.name == "repeat", dag.needrun(job)) for job in jobs]


def report_kinds(workflow: Any) -> set[str]:
    return {job.wildcards.kind for job in workflow.dag.jobs if job.rule.name == "check"}


def hush(workflow: Any) -> None:
    """Unless jobs are listed, FLTest shows the progress, and a dry run ends once it has counted them."""
    if Quietness.RULES in (workflow.output_settings.quiet or ()):
        # Set after the log's filter is made: in the profile, `progress` would hide the counts too.
        workflow.output_settings.quiet = {Quietness.RULES, Quietness.PROGRESS}
        logger.addFilter(lambda record: not str(record.msg).startswith(("Select jobs", "Execute ", "Touching ")))


def adjust(workflow: Any) -> None:
    scheduler = workflow.scheduler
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
        if name not in scheduler.global_resources:
            scheduler.global_resources[name] = limit
            workflow.register_resource(name, limit)
    # The limiter protects cluster schedulers. Here it only adds a timer, and a wake-up, for every job.
    scheduler.job_rate_limiter = None
