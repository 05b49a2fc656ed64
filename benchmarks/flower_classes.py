"""Flower's legacy cyclic strategy as an `implementation` for hunt.py."""

import pickle
from dataclasses import replace
from typing import Any

from flwr.common import Parameters
from flwr.server import strategy


class FedXgbCyclic(strategy.FedXgbCyclic):
    """It passes on one string of bytes, which is how trees travel, so a model's tensors are packed into one."""

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        packed = [
            (node, replace(one, parameters=Parameters([pickle.dumps(one.parameters)], ""))) for node, one in results
        ]
        made, metrics = super().aggregate_fit(server_round, packed, failures)
        return made and pickle.loads(made.tensors[0]), metrics
