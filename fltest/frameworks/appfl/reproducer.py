"""The part of a reproducer that drives one of APPFL's aggregators."""

from fltest.config.spec import RunSpec
from fltest.frameworks.appfl.catalog import aggregator_for
from fltest.frameworks.drivers import Driver
from fltest.frameworks.module_source import module_source
from fltest.tasks.synthetic import Scenario

_FUNCTION = """\
def aggregate(model, rounds):
    server = {name}(module_of(model), OmegaConf.create({settings!r}))
    for replies in rounds:
        for client, (count, _) in replies.items():
            server.set_client_sample_size(client, count)
        state = server.aggregate({{client: tensors(sent) for client, (_, sent) in replies.items()}})
    return arrays(state)
"""


def driver(spec: RunSpec, scenario: Scenario) -> Driver:
    """For the spec's strategy."""
    own = aggregator_for(spec.strategy.definition())
    assert own is not None
    imports = ["import torch", f"from appfl.algorithm.aggregator import {own[0]}", "from omegaconf import OmegaConf"]
    return Driver(imports, module_source(spec, scenario) + _FUNCTION.format(name=own[0], settings=own[1]))
