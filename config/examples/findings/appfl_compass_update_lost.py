"""APPFL alone, on the real clock: a client sends three updates, the second one late. Each must count once."""

import sys
import time

import torch
from appfl.algorithm.aggregator import FedCompassAggregator
from appfl.algorithm.scheduler import CompassScheduler
from omegaconf import OmegaConf

steps = {"min_local_steps": 1, "max_local_steps": 10, "speed_momentum": 0.9, "latest_time_factor": 1.2}
settings = OmegaConf.create({"num_clients": 1, "alpha": 1, "gradient_based": True, "optimize_memory": False, **steps})
aggregator = FedCompassAggregator(torch.nn.ParameterDict({"w": torch.zeros(3)}), settings)
scheduler = CompassScheduler(settings, aggregator, None)
for seconds, update in zip([0.1, 2, 0], torch.eye(3), strict=True):
    time.sleep(seconds)
    scheduler.schedule("client", {"w": -update})
scheduler.clean_up()
found = aggregator.get_parameters()["w"].tolist()
print(f"expected: [1.0, 1.0, 1.0]\nfound:    {found}")
sys.exit(found != [1, 1, 1])
