"""The floor: the benchmark's training and evaluation as a bare PyTorch loop, in one warm process.

Usage: python floor.py DATA.npz RUNS. Prints the seconds for each run.
"""

import sys
import time

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, interpolate

CLIENTS, EXAMPLES, ROUNDS, BATCH = 3, 3000, 3, 32


def federated_run(shards: list[tuple[torch.Tensor, torch.Tensor]], test: tuple[torch.Tensor, torch.Tensor]) -> None:
    model = nn.Sequential(nn.Flatten(), nn.Linear(32 * 32, 128), nn.ReLU(), nn.Linear(128, 10))
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for _ in range(ROUNDS):
        replies = []
        for x, y in shards:
            model.load_state_dict(weights)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
            for batch in torch.randperm(len(y)).split(BATCH):
                optimizer.zero_grad()
                cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
            replies.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        weights = {name: sum(reply[name] for reply in replies) / CLIENTS for name in weights}
        model.load_state_dict(weights)
        with torch.no_grad():
            logits = model(test[0])
            float(cross_entropy(logits, test[1])), float((logits.argmax(dim=1) == test[1]).float().mean())


def main(file: str, runs: int) -> None:
    torch.set_num_threads(1)
    data = np.load(file)
    x, y, x_test, y_test = (torch.from_numpy(data[key]) for key in ("x_train", "y_train", "x_test", "y_test"))
    x, x_test = (interpolate(images[:, None] / 127.5 - 1, size=32, mode="bilinear") for images in (x, x_test))
    shards = list(zip(x.split(EXAMPLES), y.long().split(EXAMPLES), strict=True))[:CLIENTS]
    federated_run(shards, (x_test, y_test.long()))
    start = time.perf_counter()
    for _ in range(runs):
        federated_run(shards, (x_test, y_test.long()))
    print((time.perf_counter() - start) / runs)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
