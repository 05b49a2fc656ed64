"""A backend of one's own: transport and aggregation, nothing else."""


def run(federation):
    weights = federation.initial_weights()
    for round in range(1, federation.spec.num_rounds + 1):
        replies = [federation.client(index).fit(weights, round) for index in range(federation.spec.num_clients)]
        total = sum(count for _, count in replies)
        weights = {name: sum(reply[name] * count for reply, count in replies) / total for name in weights}
        federation.on_round(weights)
