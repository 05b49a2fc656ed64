"""Rounds a second of Flower's FedAvg with nothing of FLTest, at the size of a hunt's plainest scenario."""

import logging
import os
import sys
import time
from types import SimpleNamespace

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity


def reply(message: Message) -> Message:
    arrays = ArrayRecord({name: Array(array.numpy() + 1) for name, array in message.content["arrays"].items()})
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 10})}), reply_to=message)


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    grid = SimpleNamespace(
        get_node_ids=lambda: [2, 3, 4], send_and_receive=lambda messages, timeout: list(map(reply, messages))
    )
    model = ArrayRecord({name: Array(np.zeros((3, 4), np.float32)) for name in ("first", "second")})
    rounds, start = int(sys.argv[1]), time.perf_counter()
    FedAvg(fraction_evaluate=0.0).start(grid, model, rounds)
    print(rounds / (time.perf_counter() - start))
