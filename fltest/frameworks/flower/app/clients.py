"""The app's ClientApp: called for real, recorded inside and outside its mods, and called again by the probes."""

import copy
import functools
import inspect
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from flwr.client import Client, ClientApp, NumPyClient
from flwr.common import Context, RecordDict

from fltest._base.arrays import Weights
from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_seed
from fltest.apps.claims import claim_of
from fltest.apps.errors import describe_error, place_of
from fltest.apps.forking import patience, rewind_files
from fltest.apps.randomness import seeded
from fltest.apps.recording import RoundRecorder
from fltest.apps.watching import watching
from fltest.checks._replay import PROBED_ROUNDS, Answer, Numbers, ReplayError
from fltest.checks.settings_used import kind_of as kind_of_setting
from fltest.frameworks.flower.app.messages import answer_in, arrays_in, kind_of, model_in, put_model, settings_in
from fltest.isolation.undo import mark_files
from fltest.trace.format import Claim
from fltest.trace.trace import Call

RUN_ID, FIRST_NODE = 1, 100
FROM_RUN_CONFIG = "run_config "


class RunConfig(dict[str, Any]):
    """Notes which keys are read, since one that only the server reads owes the clients no effect."""

    def __init__(self, values: Any = ()) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def items(self) -> Any:
        self.read.update(self)
        return super().items()


def make_context(node: int, node_config: dict[str, Any], run_config: dict[str, Any], state: Any = None) -> Any:
    """Flower's Context."""
    return Context(
        run_id=RUN_ID, node_id=node, node_config=node_config, state=state or RecordDict(), run_config=run_config
    )


@dataclass
class _Request:
    """What the client's own function was given, inside its mods."""

    message: Any
    state: Any
    seed: int
    files: int  # the mark of the app's files as they were then
    seconds: float = 0.0


@dataclass
class _Open:
    client: int
    round: int
    seed: int


class FlowerClients:
    """All nodes of the app. Make it before the app is imported, and then set `app`."""

    evaluates_in_training = sites_hold_their_own_files = False

    def __init__(self, run_config: dict[str, Any], nodes: int, seed: int, recorder: RoundRecorder) -> None:
        self.app: Any = None
        self.nodes, self.weight_name = nodes, "num-examples"
        self.has_trained = False
        self.read_by_server: set[str] = set()  # keys of the run config
        self._recorder = recorder
        self._requests: dict[str, _Request] = {}  # by the id of the call in the trace
        self._run_config, self._seed = RunConfig(run_config), seed
        self._contexts: dict[int, Any] = {}
        self._open: _Open | None = None
        self._is_probing = False
        module: Any = sys.modules[ClientApp.__module__]
        chain = module.make_ffn
        module.make_ffn = lambda function, mods: chain(self._inside(function), [self._around(mod) for mod in mods])

    @property
    def weight_may_count_steps(self) -> bool:
        """A strategy may be set to weigh by another metric."""
        return "examples" not in self.weight_name and "samples" not in self.weight_name

    def _context(self, client: int, run_config: dict[str, Any], state: Any = None) -> Any:
        return make_context(
            FIRST_NODE + client, {"partition-id": client, "num-partitions": self.nodes}, run_config, state
        )

    def call(self, client: int, round: int, message: Any) -> Any:
        """The real call, with the node's lasting state."""
        context = self._contexts.setdefault(client, self._context(client, self._run_config))
        context.node_config["num-partitions"] = self.nodes
        self._open = _Open(client, round, derive_seed(self._seed, kind_of(message), client, round))
        with seeded(self._open.seed):
            return self.app(message, context)

    def _is_kept(self, message: Any) -> bool:
        is_early = self._open is not None and self._open.round <= PROBED_ROUNDS
        return is_early and not self._is_probing and kind_of(message) in ("train", "evaluate")

    def _inside(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(message: Any, context: Any) -> Any:
            if not self._is_kept(message):
                return function(message, context)
            assert self._open is not None
            request = _Request(copy.deepcopy(message), copy.deepcopy(context.state), self._open.seed, mark_files())
            kind, start = kind_of(message), time.perf_counter()
            reply = function(message, context)
            request.seconds = time.perf_counter() - start
            if hasattr(reply, "has_content") and reply.has_content():
                self.has_trained |= kind == "train"
                id = self._recorder.add_own_call(
                    self._open.round,
                    self._open.client,
                    "own_train" if kind == "train" else "own_evaluate",
                    _place(function, kind),
                    model_in(request.message),
                    answer_in(reply, self.weight_name),
                )
                self._requests[id] = request
            return reply

        return recorded

    def _around(self, mod: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(message: Any, context: Any, call_next: Callable[..., Any]) -> Any:
            if self._is_probing:  # its clipping and noise would hide what the client's own function does
                return call_next(message, context)
            is_wanted = self._is_kept(message) and kind_of(message) == "train"
            claim = _claim(mod, {**self._run_config, **settings_in(message)}) if is_wanted else None
            if claim is None:
                return mod(message, context, call_next)
            received, before = model_in(message), []

            def noting(message: Any, context: Any) -> Any:
                reply = call_next(message, context)
                before.append(model_in(reply))
                return reply

            reply = mod(message, context, noting)
            if before and before[-1] and reply.has_content():
                assert self._open is not None
                self._recorder.add_passage(
                    self._open.round, self._open.client, claim, received, before[-1], model_in(reply)
                )
            return reply

        return recorded

    def settings(self, call: Call) -> Numbers:
        """A key of the run config counts if no message carries the like, and the clients read it or nobody does."""
        settings = settings_in(self._requests[call.id].message)
        delivered = {None, *map(kind_of_setting, settings)}
        for key, value in dict(self._run_config).items():
            kind = kind_of_setting(key)
            is_theirs = key in self._run_config.read or (key not in self.read_by_server and kind != "mu")
            if kind not in delivered and is_theirs and type(value) in (int, float):
                settings[FROM_RUN_CONFIG + key] = value
        return settings

    def has_state(self, call: Call) -> bool:
        """Whether the node's `Context.state` held anything."""
        return bool(self._requests[call.id].state)

    def replay(self, call: Call, model: Weights, settings: Numbers, like: Call) -> Answer:
        """Make the call again, without its mods."""
        request, seed = self._requests[call.id], self._requests[like.id].seed
        message, run_config = copy.deepcopy(request.message), dict(self._run_config)
        if model is not call.received:
            put_model(message, model)
        for name, value in settings.items():
            if name.startswith(FROM_RUN_CONFIG):
                run_config[name.removeprefix(FROM_RUN_CONFIG)] = value
            for record in message.content.config_records.values():
                if name in record:
                    record[name] = value
        context = self._context(int(call.client), run_config, copy.deepcopy(request.state))
        rewind_files(request.files)
        self._is_probing = True
        try:
            with _time_limit(patience(request.seconds)), seeded(seed), watching(model) as observation:
                reply = self.app(message, context)
        except (Exception, SystemExit) as error:  # the app's code
            raise ReplayError(describe_error(error)) from None
        if reply.has_error():
            raise ReplayError(reply.error.reason)
        answer = answer_in(reply, self.weight_name)
        answer.observation = observation
        answer.kept = [array for record in context.state.array_records.values() for array in arrays_in(record).values()]
        return answer


def _place(function: Any, kind: str) -> str:
    """Return the decorated function, or the method of a legacy client."""
    place, method = place_of(function), "fit" if kind == "train" else "evaluate"
    if ", " in place:
        return place
    classes = (one for base in (NumPyClient, Client) for one in base.__subclasses__() if method in vars(one))
    return next((own for one in classes if ", " in (own := place_of(vars(one)[method]))), f"the client's {method}")


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def give_up(number: int, frame: Any) -> None:
        raise FLTestError(f"no answer in {seconds:.0f} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _claim(mod: Any, settings: dict[str, Any]) -> Claim | None:
    own = mod if inspect.isfunction(mod) else type(mod)
    if isinstance(mod, functools.partial) or not own.__module__.startswith("flwr."):
        if not any(parent.__name__ == "LocalDpMod" for parent in type(mod).__mro__):
            return claim_of(mod, settings)
    elif own.__name__ in ("fixedclipping_mod", "adaptiveclipping_mod"):
        return Claim(place=own.__name__, clips=True, clip_norm=settings.get("clipping_norm"), is_exact=True)
    elif own.__name__ != "LocalDpMod":
        return None
    deviation = mod.sensitivity * math.sqrt(2 * math.log(1.25 / mod.delta)) / mod.epsilon  # the Gaussian mechanism
    return Claim(
        place=place_of(mod),
        clips=True,
        adds_noise=bool(deviation > 0),
        clip_norm=float(mod.clipping_norm),
        deviation=float(deviation),
        is_exact=True,
    )
