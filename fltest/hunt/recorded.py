"""A trained cell's trace as a scenario, so that its failure is shrunk as a generated one is."""

from pathlib import Path

import numpy as np

from fltest._base.arrays import conform, layout_problem, update_of
from fltest._base.errors import FLTestError
from fltest.config.spec import RunSpec
from fltest.federation.context import shuffled_places
from fltest.tasks.synthetic import Scenario, Update
from fltest.trace.format import AGGREGATE_FILE, round_folder
from fltest.trace.reader import Trace


def scenario_of(spec: RunSpec, folder: Path) -> Scenario:
    """Its rounds as far as every client replied. After a crash, the last one has no aggregate."""
    trace, rounds = Trace(folder), []
    model = initial = trace.initial
    for number in range(1, spec.num_rounds + 1):
        replies = trace.replies(number)
        if not replies or any(layout_problem(arrays, initial) for arrays in (model, *(one.arrays for one in replies))):
            break
        start = conform(model, initial)
        updates = {
            one.client: ({name: update_of(one.arrays[name], start[name]) for name in one.arrays}, int(one.weight))
            for one in replies
        }
        places = shuffled_places(spec, number) if spec.implementation else range(spec.num_clients)
        # A crash may come before all have trained; one that has stands in for the others.
        arrivals = sorted(range(spec.num_clients), key=lambda client: places[client])
        rounds.append([Update(client, *updates.get(client, updates[replies[0].client])) for client in arrivals])
        if not (round_folder(folder, number) / AGGREGATE_FILE).exists():
            break
        model = trace.round(number, model).result
    if not rounds:
        raise FLTestError("no client replied, so there is no round to play again")

    def is_tied(first: str, second: str) -> bool:
        models = (initial, *(update.arrays for update in rounds[0]))
        return bool(initial[first].any()) and all(np.array_equal(one[first], one[second]) for one in models)

    trainable = trace.layout.trainable
    tied_to = {name: next((first for first in trainable if is_tied(first, name)), name) for name in trainable}
    return Scenario(
        strategy=spec.strategy,
        initial=initial,
        layout=trace.layout,
        tied_to={name: tied_to.get(name, name) for name in initial},
        rounds=rounds,
    )
