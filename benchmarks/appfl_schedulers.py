"""A hunt of APPFL's schedulers that choose their own steps by the clock. hunt.py runs it in APPFL's environment.

Each runs with its own aggregator, on a simulated clock and with clients whose times are drawn from a seed. Every
update moves an element of its own, so the models alone show in which steps it counted, and with what weight.
"""

import gc
import heapq
import itertools
import logging
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from appfl.algorithm import ServerFedAsynchronous, ServerFedCompass, aggregator, scheduler
from appfl.algorithm.legacy import scheduler_compass, scheduler_dummy
from appfl.vsim import AsyncSimDriver, ClientProfile
from omegaconf import OmegaConf

SCHEDULES, UPDATES, LOCAL_STEPS = 300, 40, 100
LOG = logging.getLogger(__name__)
HINGE = {"a": 1, "b": 0}  # which discounts by 1/(1 + staleness)


@dataclass
class Update:
    """One reply. Versions count the server's steps, and `weights` has the weight in each step that used it."""

    client: int
    given: int
    arrived: int | None = None
    weights: dict[int, float] = field(default_factory=dict)


class Federation:
    """The clock and the clients around one scheduler."""

    def __init__(self, seed: int, module: Any) -> None:
        self.rng = np.random.default_rng(seed)
        self.speeds = np.exp(self.rng.normal(0, self.rng.choice([0.2, 1]), self.rng.integers(2, 7)))
        self.jitter, self.size = self.rng.choice([0.05, 0.5]), len(self.speeds)
        self.model = torch.nn.ParameterDict({"w": torch.zeros(UPDATES + self.size, dtype=torch.float64)})
        self.now, self.order, self.events = 0.0, itertools.count(), list[Any]()
        self.updates, self.versions = list[Update](), [self.model["w"].detach().clone()]
        self.faults = list[str]()
        module.time = SimpleNamespace(time=lambda: self.now)
        module.threading = SimpleNamespace(Lock=threading.Lock, Timer=self.timer)

    def later(self, seconds: float, action: Callable[[], Any]) -> None:
        heapq.heappush(self.events, (self.now + seconds, next(self.order), action))

    def timer(self, seconds: float, action: Any, args: Any = (), kwargs: Any = None) -> Any:
        actions = [partial(action, *args, **kwargs or {})]
        return SimpleNamespace(
            start=lambda: self.later(seconds, lambda: actions and actions[0]()), cancel=actions.clear
        )

    def see(self, model: Any) -> None:
        """Note a step of the server, if this model is a new one."""
        if (moved := self.versions[-1] - model["w"].detach()).any():
            for place in moved.nonzero().ravel().tolist():
                self.updates[place].weights[len(self.versions) - 1] = float(moved[place])
            self.versions.append(model["w"].detach().clone())

    def train(self, client: int, model: Any) -> tuple[Update, dict[str, Any]]:
        """Return a client's update, as received − trained."""
        if not torch.equal(model["w"], self.versions[-1]):
            self.faults.append("a client was given an old model")
        self.updates.append(update := Update(client, len(self.versions) - 1))
        return update, {"w": torch.eye(len(model["w"]), dtype=torch.float64)[len(self.updates) - 1]}

    def call(self, client: int, model: Any, steps: int, hand_in: Callable[..., Any]) -> None:
        self.see(model)
        update, sent = self.train(client, model)
        seconds = steps * self.speeds[client] * np.exp(self.rng.normal(0, self.jitter))
        self.later(seconds, lambda: (setattr(update, "arrived", len(self.versions) - 1), hand_in(client, sent)))

    def run(self, model: Callable[[], Any]) -> None:
        while self.events and len(self.updates) < UPDATES:
            self.now, _, action = heapq.heappop(self.events)
            action()
            self.see(model())
        self.faults += ["the federation stood still"] * (len(self.updates) < UPDATES)

    def judge(self, *, is_normalised: bool = False) -> Iterator[str]:
        """Yield what is wrong. The legacy classes discount an update on arrival, as FedCompass's paper does."""
        yield from self.faults
        for place, update in enumerate(self.updates):
            if not update.weights and any(one.weights for one in self.updates[place:] if one.client == update.client):
                yield "an update was lost"
            if len(update.weights) > 1:
                yield "an update counted twice"
            for step, weight in update.weights.items():
                others = sum(1 / (1 + step - one.given) for one in self.updates if step in one.weights)
                right = [1 / (1 + version - update.given) for version in {step, update.arrived} - {None}]
                if not np.isclose(right, weight * (others if is_normalised else self.size)).any():
                    yield "an update was discounted for another staleness than its own"


def _through(federation: Federation, server: Any, told: Callable[[], dict[str, float]]) -> None:
    def hand_in(client: int, sent: Any) -> None:
        def answer(model: Any, settings: Any) -> None:
            federation.call(client, model, settings["local_steps"], hand_in)

        if isinstance(reply := server.schedule(client, sent, **told()), Future):
            reply.add_done_callback(lambda done: answer(*done.result()))
        else:
            answer(*reply)

    for client in range(federation.size):
        federation.call(client, federation.model, LOCAL_STEPS, hand_in)
    federation.run(server.aggregator.get_parameters)


def _settings(federation: Federation, **more: Any) -> Any:
    shared = {"alpha": 1, "gradient_based": True, "staleness_fn": "hinge", "staleness_fn_kwargs": HINGE}
    return OmegaConf.create({"num_clients": federation.size, **shared, **more})


def compass(seed: int) -> Iterator[str]:
    federation = Federation(seed, scheduler.compass_scheduler)
    settings = _settings(
        federation, min_local_steps=20, max_local_steps=LOCAL_STEPS, speed_momentum=0.9, latest_time_factor=1.2
    )
    own = aggregator.FedCompassAggregator(federation.model, settings, LOG)
    _through(federation, scheduler.CompassScheduler(settings, own, LOG), dict)
    return federation.judge()


def queue(seed: int) -> Iterator[str]:
    federation = Federation(seed, scheduler.queue_scheduler)
    discount = {"staleness_fn": "harmonic", "staleness_fn_kwargs": {"beta": 1}}
    settings = _settings(federation, t_sync=LOCAL_STEPS, safety_buffer=5, **discount)
    own = aggregator.FedQueueAggregator(federation.model, settings, None)

    def told() -> dict[str, float]:
        return {"queue_time": federation.rng.exponential(20), "compute_second_per_step": 1}

    _through(federation, scheduler.QueueScheduler(settings, own, LOG), told)
    return federation.judge(is_normalised=True)


def legacy(seed: int, *, has_groups: bool) -> Iterator[str]:
    federation, inbox = Federation(seed, scheduler_compass), []
    size, kind = federation.size, ServerFedCompass if has_groups else ServerFedAsynchronous
    own = kind(None, federation.model, None, size, "cpu", alpha=1, staleness_func={"name": "hinge", "args": HINGE})

    def hand_in(client: int, sent: Any) -> None:
        inbox.append((client, sent))
        server.update()

    def send(model: Any, settings: Any, client: int) -> None:
        federation.call(client, model, settings.get("steps", LOCAL_STEPS), hand_in)

    line = SimpleNamespace(recv_local_model_from_client=lambda _: inbox.pop(), send_global_model_to_client=send)
    if has_groups:
        server = scheduler_compass.SchedulerCompassMPI(line, own, LOCAL_STEPS, size, 10**6, 0.1, LOG, False)
    else:
        server = scheduler_dummy.SchedulerDummy(line, own, size, 10**6)
    for client in range(size):
        send(federation.model, {}, client)
    federation.run(own.model.state_dict)
    return federation.judge()


def simulated(seed: int) -> Iterator[str]:
    federation = Federation(seed, SimpleNamespace())  # this class has a simulated clock of its own
    settings = _settings(federation)
    own = scheduler.AsyncScheduler(settings, aggregator.FedAsyncAggregator(federation.model, settings, LOG), LOG)

    def client(index: int) -> Any:
        held: dict[str, Any] = {}
        return SimpleNamespace(
            get_id=lambda: index,
            load_parameters=lambda model: held.update(model=model),
            train=lambda: held.update(sent=federation.train(index, held["model"])[1]),
            get_parameters=lambda: (held["sent"], {"current_local_steps": federation.rng.integers(50, 150)}),
        )

    server = SimpleNamespace(
        scheduler=own,
        get_parameters=own.get_parameters,
        training_finished=lambda: len(federation.updates) >= UPDATES,
        global_update=lambda client_id, local_model, **_: federation.see(own.schedule(client_id, local_model)),
    )
    profiles = dict(enumerate(map(ClientProfile, federation.speeds)))
    at_once = federation.rng.integers(1, federation.size + 1)
    AsyncSimDriver(server, list(map(client, profiles)), profiles, at_once, LOG, seed, base_step_time=1.0).run()
    return federation.judge()


HUNTS: dict[str, Callable[[int], Iterator[str]]] = {
    "CompassScheduler": compass,
    "QueueScheduler": queue,
    "SchedulerCompass": partial(legacy, has_groups=True),
    "SchedulerDummy": partial(legacy, has_groups=False),
    "AsyncSimDriver": simulated,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the legacy classes say that they are deprecated
    gc.freeze()  # APPFL collects several times for each update
    for name, hunt in HUNTS.items():
        seeds = defaultdict(list)
        for seed in range(SCHEDULES):
            for fault in set(hunt(seed)):
                seeds[fault].append(seed)
        print(f"{name}: {SCHEDULES} schedules of {UPDATES} updates")
        for fault, found in seeds.items():
            print(f"  {fault}, in {len(found)} of them; the first has the seed {found[0]}")
