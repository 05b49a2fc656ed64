"""`python job.py` runs the job on NVFlare's simulator."""

import argparse

from model import Net
from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.recipe import SimEnv

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.05)
    arguments = parser.parse_args()
    recipe = FedAvgRecipe(
        name="curves",
        model=Net(),
        min_clients=2,
        num_rounds=3,
        train_script="client.py",
        train_args=f"--lr {arguments.lr}",
    )
    recipe.execute(SimEnv(num_clients=2))
