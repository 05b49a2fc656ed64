"""The `reference` backend."""

from fltest.federation.facade import Federation


def run(federation: Federation) -> None:
    """Train the cell, one client after another."""
    spec = federation.spec
    weights = federation.initial_weights()
    for round in range(1, spec.num_rounds + 1):
        replies = [federation.client(index).fit(weights, round) for index in range(spec.num_clients)]
        weights = federation.aggregate(replies)
        federation.on_round(weights)
