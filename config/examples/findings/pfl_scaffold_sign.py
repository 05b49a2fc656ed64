"""pfl alone: one user takes one step on the loss w, so SCAFFOLD's control must become its gradient, 1."""

import os
import sys

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm.scaffold import SCAFFOLD, SCAFFOLDParams
from pfl.data import FederatedDataset
from pfl.data.user_state import InMemoryUserStateStorage
from pfl.hyperparam import NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel

os.environ["PFL_PYTORCH_DEVICE"] = "cpu"
module, states = torch.nn.Linear(1, 1, bias=False), InMemoryUserStateStorage()
module.loss, module.metrics = lambda x: module(x).sum(), lambda x: {}
SCAFFOLD().run(
    SCAFFOLDParams(1, 1, 1, None, population=1, use_gradient_as_control_variate=False, user_state_storage=states),
    SimulatedBackend(FederatedDataset.from_slices({0: [np.ones((1, 1))]}, lambda: 0), None),
    PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1)),
    NNTrainHyperParams(local_batch_size=1, local_num_epochs=1, local_learning_rate=0.1),
    send_metrics_to_platform=False,
)
control = states.load_state("0", "local_c")["weight"].item()
print(f"expected: 1\nfound:    {control:.3g}")
sys.exit(abs(control - 1) > 1e-3)
