"""fluke alone: a client takes 100 steps on the loss w, so SCAFFOLD's control stands for a gradient of 1."""

import sys

import torch
from fluke.algorithms.scaffold import SCAFFOLDClient, SCAFFOLDServer
from fluke.config import OptimizerConfigurator
from fluke.data import FastDataLoader

data = FastDataLoader(torch.ones(200, 1), torch.zeros(200), num_labels=1, batch_size=2)
optimizer = OptimizerConfigurator({"name": "SGD", "lr": 0.01, "momentum": 0.9})
client = SCAFFOLDClient(0, data, None, optimizer, lambda output, y: output.mean(), local_epochs=1)
server = SCAFFOLDServer(torch.nn.Linear(1, 1, bias=False), None, [client])
client.set_channel(server.channel)
server.broadcast_model([client])
client.local_update(1)
control = client.control["weight"].item()
print(f"expected: 1\nfound:    {control:.3g}")
sys.exit(abs(control - 1) > 1e-3)
