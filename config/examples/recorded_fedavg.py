"""FedAvg on linear regression in plain NumPy. Run it, then `fltest audit trace`."""

import numpy as np

from fltest import Recorder

rng = np.random.default_rng(0)
truth = rng.normal(size=8)
inputs = {name: rng.normal(size=(count, 8)) for name, count in {"north": 40, "south": 90, "east": 170}.items()}
model = {"slope": np.zeros(8), "offset": np.zeros(1)}


def train(model, x):
    error = x @ model["slope"] + model["offset"] - (x @ truth + 1)
    return {"slope": model["slope"] - 0.3 * x.T @ error / len(x), "offset": model["offset"] - 0.3 * error.mean()}


recorder = Recorder("trace")
recorder.initial(model)
for round in range(1, 6):
    replies = {client: train(model, x) for client, x in inputs.items()}
    for client, sent in replies.items():
        recorder.reply(round, client, received=model, sent=sent, weight=len(inputs[client]))
    counts = [len(x) for x in inputs.values()]
    model = {name: np.average([sent[name] for sent in replies.values()], axis=0, weights=counts) for name in model}
    recorder.aggregate(round, model)
