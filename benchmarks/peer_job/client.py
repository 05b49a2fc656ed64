"""A site that makes up its update, its weight, the order of its tensors and the time that it takes."""

import sys
import time

import numpy as np
import nvflare.client as flare

flare.init()
seed = int(sys.argv[1]), int(flare.get_site_name()[-1])
steps = int(10 ** np.random.default_rng(seed).uniform(0, 3))
while flare.is_running():
    received = flare.receive()
    rng = np.random.default_rng([*seed, received.current_round or 0])
    time.sleep(rng.uniform(0, 0.3))
    model = {str(name): received.params[name] for name in rng.permutation(list(received.params))}
    sent = {name: array + rng.normal(0, 0.1, array.shape).astype(array.dtype) for name, array in model.items()}
    flare.send(flare.FLModel(params=sent, meta={"NUM_STEPS_CURRENT_ROUND": steps}))
