"""`hunt`: synthetic rounds on each backend's own strategies, or on a user's."""

from argparse import Namespace
from dataclasses import fields

from fltest.commands.check import options_of
from fltest.pipeline.hunt_plan import HuntRequest, plan_hunt
from fltest.pipeline.invoke import run_snakemake
from fltest.pipeline.plan import Plan
from fltest.pipeline.request import Request


def plan_of(arguments: Namespace) -> Plan:
    """Return the plan that the flags ask for."""
    return plan_hunt(HuntRequest(**{field.name: getattr(arguments, field.name) for field in fields(HuntRequest)}))


def hunt(arguments: Namespace) -> int:
    """Hunt what is not cached, and write the report and the reproducers."""
    request = Request(plan_of(arguments), verbose=arguments.verbose, strict=arguments.strict)
    return run_snakemake(request, options_of(arguments))
