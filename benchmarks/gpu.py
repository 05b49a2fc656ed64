"""`cuda_graphs` against an eager PyTorch loop on the same card: NIID-Bench's rounds, on the bundled images ten times.

Both start from the same weights, take the same batches and keep their shards on the device. The first round, in which
the graphs are captured and checked, is timed apart.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from fltest._base.arrays import Weights, digest
from fltest._base.seeds import derive_rng
from fltest.cell.sandbox import ENVIRONMENT
from fltest.config.data import source_of
from fltest.config.loading import config_from_data
from fltest.core.orchestrator import RunSpec, expand_run_specs
from fltest.data.catalog import BUNDLED_FILE
from fltest.data.prepare import prepare
from fltest.tasks.data import Data
from fltest.tasks.supervised import SupervisedTask
from fltest.tasks.task import Assignment

CLIENTS, ROUNDS, TOLD = range(10), 3, {"lr": 0.01, "epochs": 10, "batch_size": 64}
KEYS = {"dataset_partitions": 10, "image_size": "native", "client_momentum": 0.9, "client_weight_decay": 1e-5}


def eager_rounds(spec: RunSpec, task: SupervisedTask, data: Data) -> Callable[[int], list[Weights]]:
    model = task.new_model().to(spec.device)
    shards = [[torch.from_numpy(array).to(spec.device) for array in data.shard(client)] for client in CLIENTS]

    def turn(client: int, round: int) -> Weights:
        (x, y), rng = shards[client], derive_rng(spec.seed, "training", client, round)
        rng.integers(2**62)  # FLTest seeds dropout with this draw
        model.load_state_dict({name: torch.from_numpy(array) for name, array in task.initial.items()})
        optimizer = torch.optim.SGD(model.parameters(), TOLD["lr"], momentum=0.9, weight_decay=1e-5)
        for _ in range(TOLD["epochs"]):
            for batch in torch.from_numpy(rng.permutation(len(y))).to(spec.device).split(TOLD["batch_size"]):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
        return {name: tensor.cpu().numpy().copy() for name, tensor in model.state_dict().items()}

    return lambda round: [turn(client, round) for client in CLIENTS]


def measure(train: Callable[[int], list[Weights]]) -> tuple[float, float, list[str]]:
    seconds, digests = [], []
    for round in range(1, ROUNDS + 1):
        start = time.perf_counter()
        models = train(round)
        seconds.append(time.perf_counter() - start)
        digests += map(digest, models)
    return seconds[0], float(np.mean(seconds[1:])), digests


def main(folder: Path, device: str, copies: int) -> bool:
    with np.load(BUNDLED_FILE) as data:
        np.savez(folder / "d.npz", **{key: np.concatenate([data[key]] * copies) for key in data})
    keys = {**KEYS, "dataset": "d.npz", "device": device, "cuda_graphs": True}
    (spec,) = expand_run_specs(config_from_data(keys, folder / "gpu.yaml"))
    prepare(source_of(spec), folder)
    task = SupervisedTask(spec, folder, folder)

    def captured(round: int) -> list[Weights]:
        given = {"round": round, "model": task.initial, "told": TOLD, "peers": lambda: CLIENTS}
        return [task.train(Assignment(client=client, **given)).model for client in CLIENTS]

    theirs, ours = measure(eager_rounds(spec, task, Data(folder, spec))), measure(captured)
    for name, (first, later, _) in {"eager": theirs, "cuda_graphs": ours}.items():
        print(f"{name}: {first:.2f} s for the first round, {later:.2f} s for a later one")
    ratio, is_same = theirs[1] / ours[1], theirs[2] == ours[2]
    print(f"{ratio:.1f} times as fast (target 10); the weights {'are identical' if is_same else 'DIFFER'}")
    print(*task.warnings, sep="\n")
    return is_same and ratio >= 10


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device")
    print(torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch), "cuda", copies=10))
