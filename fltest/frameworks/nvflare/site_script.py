"""The training script of the job. Its argument is the cell's scratch folder."""

import sys

import nvflare.client as flare

from fltest._base.arrays import Weights
from fltest.federation.facade import open_federation
from fltest.frameworks.nvflare.site import serve_task

if __name__ == "__main__":
    federation = open_federation(sys.argv[1])
    memories: dict[str, Weights] = {}
    flare.init()
    while flare.is_running():
        serve_task(flare, federation, memories)
