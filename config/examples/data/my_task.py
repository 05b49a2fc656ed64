import numpy as np
import torch
from torch import nn


def worst_error(outputs, targets):
    return np.abs(outputs - targets).max()


class NextValue(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(1, 16, batch_first=True), nn.Linear(16, 1)

    def forward(self, series):
        return self.head(self.gru(series[..., None])[0][:, -1])[:, 0]


def waves(count, speed):
    return torch.sin(6.3 * torch.rand(count, 1) + speed * torch.arange(9))


class Forecast:
    """Each client has waves of its own speed, and the model continues them."""

    def model(self):
        return NextValue()

    def data(self, client, num_clients):
        return waves(96 + 32 * client, 0.3 + 0.2 * client / num_clients)

    def train(self, model, data, settings):
        optimizer = torch.optim.SGD(model.parameters(), lr=settings["lr"])
        for _ in range(settings["epochs"]):
            for batch in data[torch.randperm(len(data))].to(settings["device"]).split(settings["batch_size"]):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(batch[:, :-1]), batch[:, -1]).backward()
                optimizer.step()
        return len(data)

    def evaluate(self, model):
        test = waves(200, 0.4)
        return {"mse": nn.functional.mse_loss(model.cpu()(test[:, :-1]), test[:, -1])}
