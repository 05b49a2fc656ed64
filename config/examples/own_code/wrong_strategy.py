"""A Flower strategy with a bug that only a model with BatchNorm shows."""

from flwr.serverapp.strategy import FedAvg


class ParametersOnly(FedAvg):
    """Meant as FedAvg, but it keeps the server's running statistics and drops the clients'."""

    def configure_train(self, server_round, arrays, config, grid):
        self.sent = arrays
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        for name in list(arrays):
            if ".running_" in name:
                arrays[name] = self.sent[name]
        return arrays, metrics
