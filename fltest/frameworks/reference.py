"""The reference: a plain loop."""

from fltest.frameworks.federation import Federation
from fltest.frameworks.formula import FormulaAggregator


def run(federation: Federation) -> None:
    spec = federation.spec
    aggregator = FormulaAggregator(federation)
    weights = federation.initial_weights()
    for round in range(1, spec.num_rounds + 1):
        replies = [federation.client(index).fit(weights, round) for index in range(spec.num_clients)]
        weights = aggregator.aggregate(replies)
        federation.on_round(weights)
