"""NVFlare alone: the FedOpt controller after a round with replies, and then one without."""

import sys

import numpy as np
import torch
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.abstract.fl_model import FLModel, ParamsType
from nvflare.app_opt.pt.fedopt_ctl import FedOpt

network = torch.nn.BatchNorm1d(1)
server = FedOpt(source_model=network, device="cpu", num_clients=1, num_rounds=2)
server.fl_ctx, server.torch_model = FLContext(), network
server.optimizer = torch.optim.SGD(network.parameters(), lr=1)

model = FLModel(params={name: tensor.numpy().copy() for name, tensor in network.state_dict().items()})
update = {name: np.ones_like(array) for name, array in model.params.items()}
means = []
for mean_update in (update, {}):  # the second is what its aggregation gives for no reply
    model = server.update_model(model, FLModel(params=mean_update, params_type=ParamsType.DIFF))
    means.append(model.params["running_mean"].item())
print(f"expected: running_mean {means[0]}\nfound:    running_mean {means[1]}")
sys.exit(means[0] != means[1])
