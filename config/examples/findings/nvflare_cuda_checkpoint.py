"""The device that NVFlare's FedOpt job for the CPU asks torch to load its checkpoint on.

CUDA and the loading are mocked, so this does not confirm what happens on a machine with a GPU.
"""

import sys
import tempfile
from unittest import mock

import torch
from nvflare.apis.fl_context import FLContext
from nvflare.app_opt.pt.recipes.fedopt import FedOptRecipe

model = torch.nn.Linear(1, 1)
with tempfile.NamedTemporaryFile() as checkpoint:
    recipe = FedOptRecipe(model=model, initial_ckpt=checkpoint.name, min_clients=1, train_script=__file__, device="cpu")
    persistor = recipe._job._deploy_map["server"].app_config.components["persistor"]
    persistor.model = model  # as when the job starts
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.load", return_value=model.state_dict()) as load,
    ):
        persistor.load_model(FLContext())
device = str(load.call_args.kwargs["map_location"])
print(f"expected: cpu\nfound:    {device}")
sys.exit(device != "cpu")
