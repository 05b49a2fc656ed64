"""A script's framework is known by its imports, however they are written."""

import pytest

from fltest._base.sources import packages_named


@pytest.mark.parametrize(
    ("source", "packages"),
    [
        ("import numpy as np, flwr as fl, task", {"numpy", "flwr", "task"}),
        ("\ufeffimport flwr.server\r\nimport torch\r\n", {"flwr", "torch"}),
        ("import os; from flwr.app import torch, Message", {"os", "flwr"}),
        ("if True: import nvflare.client as flare  # and not, flwr", {"nvflare"}),
        ("# import flwr\nfrom . import flwr\nprint 'import flwr'", set()),
    ],
)
def test_each_way_of_importing_is_seen(source, packages):
    assert packages_named(source.encode()) == packages
