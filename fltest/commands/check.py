"""`diff`, `run` and `metamorphic`."""

import sys
from argparse import Namespace

from fltest.config.loading import load_config
from fltest.config.schema import Config, notices
from fltest.pipeline.invoke import Options, run_snakemake
from fltest.pipeline.plan import Plan
from fltest.pipeline.request import Request


def config_of(arguments: Namespace) -> Config:
    config = load_config(arguments.config)
    for notice in notices(config):
        print(notice, file=sys.stderr)
    return config


def options_of(arguments: Namespace) -> Options:
    return Options(cores=arguments.cores, fresh=arguments.fresh, profile=arguments.profile)


def check(arguments: Namespace) -> int:
    plan = Plan(config_of(arguments), arguments.command, arguments.output)
    plan.check_runnable()
    return run_snakemake(Request(plan, verbose=arguments.verbose), options_of(arguments))
