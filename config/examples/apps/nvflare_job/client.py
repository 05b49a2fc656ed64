"""Each site fits a curve to generated points of its own."""

import argparse

import nvflare.client as flare
import torch
from model import Net


def load(site):
    """Its training points and its test points."""
    x = torch.randn(90 + 70 * site, 8, generator=torch.Generator().manual_seed(site)) + 0.1 * site
    y = x[:, 0].sin() + x[:, 1] * x[:, 2]
    return (x[25:], y[25:]), (x[:25], y[:25])


@torch.no_grad()
def loss_of(model, x, y):
    return torch.nn.functional.mse_loss(model.eval()(x), y).item()


def fit(model, x, y, lr):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=lr)
    for rows in torch.randperm(len(x)).tensor_split(len(x) // 16):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
        optimizer.step()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    lr = parser.parse_args().lr
    flare.init()
    training, test = load(int(flare.get_site_name().removeprefix("site-")))
    model = Net()
    while flare.is_running():
        received = flare.receive()
        model.load_state_dict(received.params)
        metrics = {"loss": loss_of(model, *test)}
        fit(model, *training, lr)
        meta = {"NUM_STEPS_CURRENT_ROUND": len(training[0])}
        flare.send(flare.FLModel(params=model.state_dict(), metrics=metrics, meta=meta))


if __name__ == "__main__":
    main()
