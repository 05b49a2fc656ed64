"""The app's clients: called for real, recorded inside and outside their mods, and called again by the probes."""

import contextlib
import copy
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from fltest._base.arrays import Weights
from fltest._base.mapped import spilled
from fltest._base.rounds import ClientId, Reply
from fltest._base.seeds import derive_seed
from fltest.apps import debugging
from fltest.apps.errors import describe_error
from fltest.apps.forking import patience, rewind_files
from fltest.apps.recording import RoundRecorder
from fltest.checks._replay import PROBED_ROUNDS, Answer, Change, Numbers, Reordering, ReplayError, Setting
from fltest.config.commands import node_config_of
from fltest.config.spec import RunSpec, app_launch
from fltest.frameworks.flower.app.contexts import make_context, missing_node_config, new_state
from fltest.frameworks.flower.app.inside import Inside, Visit, make_calls
from fltest.frameworks.flower.app.kept import store_tensors
from fltest.frameworks.flower.app.messages import (
    action_of,
    arrays_kept,
    content_of,
    kind_of,
    put_number,
    put_record,
)
from fltest.frameworks.flower.app.names import Names, in_trace
from fltest.frameworks.flower.app.nodes import Nodes
from fltest.frameworks.flower.app.settings import FROM_RUN_CONFIG, RunConfig, settings_of
from fltest.frameworks.flower.app.tape import Tape, TapedCall, failing_call, recorded_reply
from fltest.records.findings import Finding
from fltest.trace.format import MODEL, CallKind
from fltest.trace.trace import Call

_OWN_KINDS: dict[str, CallKind] = {"train": "own_train", "evaluate": "own_evaluate", "query": "own_query"}


@dataclass
class _Request:
    """All that it takes to make a call again."""

    inside: Inside
    nodes: Nodes
    version: Any
    node_config: dict[str, Any]
    seed: int
    folder: Path
    reading: RunConfig | None = None  # the run config that its first probe was given
    has_state: bool = False


def _reply_with(name: str, arrays: Weights, recorded: Any, train: Callable[[], Any]) -> Any:
    """Return the recorded reply, or else a new one, with these tensors in its model."""
    put_record(reply := train() if recorded is None else copy.deepcopy(recorded), name, arrays)
    return reply


class FlowerClients:
    """All clients of the app, counted from 0. `connect` gives them their code."""

    evaluates_in_training = starts_afresh = sites_hold_their_own_files = False

    def __init__(self, spec: RunSpec, run_config: dict[str, Any], recorder: RoundRecorder) -> None:
        self.count = spec.num_clients
        self.may_grow = "num_clients" not in spec.stated
        self.names = Names()
        self.turns: Counter[tuple[int, str]] = Counter()  # how often each client's functions have answered
        self._calls: Counter[tuple[int, str, int]] = Counter()  # the same, by round
        self.masking: Numbers = {}
        self.unmasked: dict[ClientId, tuple[Any, Reply]] = {}  # the model that each client got, and its reply to mask
        self.reordered: list[Reordering] = []
        self._recorder, self.run_config, self._seed = recorder, run_config, spec.seed
        self._stated_configs = app_launch(spec).node_config
        self._requests: dict[str, _Request] = {}  # by the id of the call in the trace
        self._kept_rounds: dict[str, set[int]] = defaultdict(set)  # by the type of the message
        self._states: dict[int, tuple[Any, dict[str, Any]]] = {}
        self.nodes: Nodes
        self._partition: type = int
        self.tape = Tape(recorder)

    def connect(self, nodes: Nodes, count: int | None = None, *, partition: type = int) -> None:
        """Start a federation. `count` is the number of its nodes, if the app's own code has chosen that."""
        self.nodes, self._states, self._partition = nodes, {}, partition
        if count is not None:
            self.count, self.may_grow = count, False

    def node_id(self, client: int) -> int:
        """Return a node's id, which is as large and as random as Flower's own."""
        return derive_seed(self._seed, "node", client)

    @property
    def weight_name(self) -> str:
        """What the app calls a reply's weight."""
        return self.names.weight

    @property
    def weight_may_count_steps(self) -> bool:
        """A strategy may be set to weigh by another metric."""
        return "examples" not in self.weight_name and "samples" not in self.weight_name

    @property
    def shared_in_simulation(self) -> str | None:
        """Flower's simulation gives one worker's process to one client after another."""
        return "modules and files" if self.nodes.can_be_joined else None

    def _node_config(self, client: int) -> dict[str, Any]:
        usual = {"partition-id": self._partition(client), "num-partitions": self._partition(self.count)}
        return usual | node_config_of(self._stated_configs, client)

    def _round_of(self, client: int, message: Any) -> int:
        """Until a model has been aggregated, a round is told by how often the client has been asked the same."""
        if self._recorder.number == 1:
            return self.turns[client, action_of(message)] + 1
        return self._recorder.number - (kind_of(message) == "evaluate")

    def call(self, client: int, message: Any) -> tuple[Any, float]:
        """Make the real call, with the node's lasting state. Return the reply, and the seconds that it took."""
        action, round, kind = action_of(message), self._round_of(client, message), kind_of(message)
        state, node_config = self._states.get(client) or (new_state(), self._node_config(client))
        # An asynchronous server may call a client twice in a round. That must not give the same draws again.
        repeat = self._calls[client, action, round]
        self._calls[client, action, round] += 1
        kept, seed = self._kept_rounds[action], derive_seed(self._seed, kind, client, round, *[repeat] * bool(repeat))
        inside = Inside(is_kept=kind in _OWN_KINDS and not repeat and (round in kept or len(kept) < PROBED_ROUNDS))
        request = _Request(inside, self.nodes, self.nodes.version((round, action)), node_config, seed, Path.cwd())
        context = make_context(self.node_id(client), node_config, dict(self.run_config), state)

        taped = self.tape.begin(TapedCall(client, round, action, seed, node_config, message, state))
        if (recorded := self._in_replay(taped, message)) is not None:
            self.turns[client, action] += 1
            return recorded, 0.0

        start, work = time.perf_counter(), partial(make_calls, [Visit(message, context, seed, inside)])
        try:
            reply, context, request.inside = self.nodes.run(client, request.version, work, is_probe=False)
        except KeyError as error:
            raise missing_node_config(error, node_config) or error from None
        seconds = time.perf_counter() - start

        self._states[client] = context.state, node_config
        is_own = request.inside.sent is not None
        self._record(client, round, action, request)
        self.tape.has_masks = bool(self.masking)
        self.tape.end(reply, is_own=is_own)
        return reply, seconds

    def _in_replay(self, call: TapedCall, message: Any) -> Any:
        """Return a recorded reply, if there is one. A call that failed is made in the place of the server's first."""
        if failed := failing_call():
            context = make_context(self.node_id(failed.client), failed.node_config, dict(self.run_config), failed.state)
            work = partial(make_calls, [Visit(failed.message, context, failed.seed, Inside())])
            alone = partial(debugging.call_alone, work, f"client {failed.client}")
            self.nodes.run(failed.client, self.nodes.version(None), alone, is_probe=False)
        if focus := debugging.focus():
            debugging.allow_breakpoints(are_allowed=self._recorder.number >= focus.round)
        return recorded_reply(call, message)

    def keep_inputs(self, findings: Sequence[Finding]) -> None:
        """Store the calls or the replies of these failures."""
        self.tape.keep(findings)

    def _record(self, client: int, round: int, action: str, request: _Request) -> None:
        inside, names, kind = request.inside, self.names, action.partition(".")[0]
        self.masking = inside.masking or self.masking
        self.turns[client, action] += kind in _OWN_KINDS and (inside.sent is not None or not inside.is_kept)
        if inside.sent is not None:
            self._kept_rounds[action].add(round)
            given = content_of(inside.message)
            if kind == "train":
                names.learn(given, inside.sent)
            answer = names.answer(inside.sent, kind)
            model = names.model_given(given) if answer.arrays or kind == "evaluate" else None
            place = inside.place if ", " in inside.place else f"the client's {action}"
            fields = {"place": place, "action": action, "model_name": model or "", "values": list(given.values)}
            entry = answer.entry(
                client, _OWN_KINDS[kind], is_model_guessed=names.is_guessed, claim=inside.claim, **fields
            )
            id = self._recorder.add_own_call(round, entry, in_trace(given.arrays | given.values, model), answer)
            self._requests[id], inside.sent = request, None
            request.has_state = bool(arrays_kept(inside.state))
            for kept in filter(None, (inside.message, inside.reply)):
                store_tensors(kept, self._recorder.held)
            store_tensors(inside.state, spilled)
        if inside.unmasked:
            given, answer = inside.unmasked[0], names.answer(inside.unmasked[1], kind)
            received = names.model_in(given)
            self.unmasked[client] = received, Reply(client, answer.arrays, answer.weight or 0.0)
        inside.unmasked = None

    def settings(self, call: Call) -> dict[str, Setting]:
        """Return the numbers in the message, and those of the run config that are the clients' to use."""
        request = self._requests[call.id]
        assert request.reading is not None, "the call has been made again"
        given = content_of(copy.deepcopy(request.inside.message))
        return settings_of(given, self.run_config, request.reading, has_mods=request.inside.has_mods)

    def has_state(self, call: Call) -> bool:
        """Whether the node's `Context.state` held any arrays."""
        return self._requests[call.id].has_state

    def reorderings(self) -> Sequence[Reordering]:
        """Return what the server did when replies without a model came in another order."""
        return self.reordered

    def _visit(self, call: Call, change: Change, run_config: dict[str, Any]) -> Visit:
        request = self._requests[call.id]
        state, node_config = copy.deepcopy(request.inside.state), copy.copy(request.node_config)
        context = make_context(self.node_id(int(call.client)), node_config, run_config, state)
        message = copy.deepcopy(request.inside.message)
        for name, arrays in change.records.items():
            if arrays is not call.given.get(name):
                put_record(message, call.entry.model_name if name == MODEL else name.rstrip(" "), dict(arrays))
        for name, value in change.settings.items():
            put_number(message, name, value)
        seed, seconds = self._requests[(change.like or call).id].seed, request.inside.seconds
        model = dict(change.records.get(MODEL, call.received))
        inside, plant = Inside(is_probe=True, mods=change.filters), change.plant
        if plant and plant.reply:
            recorded = request.inside.reply if plant.skips_training else None
            inside.replace_reply = partial(_reply_with, str(self.names.sent), plant.reply, recorded)
        seed = seed if change.seed is None else change.seed
        return Visit(message, context, seed, inside, model, change.stop, patience(seconds), plant, change.seed)

    def replay(self, call: Call, change: Change) -> Answer:
        """Make the call again, as a rule without its mods. The first time, note which of its run config it reads."""
        request = self._requests[call.id]
        own = {name: value for name, value in change.all_settings.items() if name.startswith(FROM_RUN_CONFIG)}
        run_config = self.run_config | {name.removeprefix(FROM_RUN_CONFIG): value for name, value in own.items()}
        if request.reading is None and not change.plant:
            request.reading = RunConfig(run_config)
            with contextlib.suppress(ReplayError):
                return self._replay(call, change, request.reading if run_config else {})
            request.reading.is_copied = True  # by a library that takes only a plain dictionary
        return self._replay(call, change, run_config)

    def _replay(self, call: Call, change: Change, run_config: dict[str, Any]) -> Answer:
        first, visits = change.before[0] if change.before else call, [self._visit(call, change, run_config)]
        if change.before:
            visits.insert(0, replace(self._visit(*change.before, run_config), watched=None))
            visits[1].context = visits[0 if first.client == call.client else 1].context
        if change.is_afresh and not change.like:
            visits[0].seed = None
        request, client = self._requests[first.id], int(first.client)
        rewind_files(request.inside.files)
        try:
            with contextlib.chdir(request.folder):
                work = partial(make_calls, visits)
                reply, context, inside = request.nodes.run(
                    client, request.version, work, is_probe=True, afresh=request.seed if change.is_afresh else None
                )
        except ReplayError:
            raise
        except (Exception, SystemExit) as error:  # the app's code
            raise ReplayError(describe_error(error)) from None
        if reply is None:
            return Answer(arrays={}, weight=None, metrics={}, observation=inside.observation)
        if hasattr(reply, "has_error") and reply.has_error():
            raise ReplayError(reply.error.reason)
        answer = self.names.answer(content_of(reply, is_reply=True), kind_of(visits[-1].message))
        answer.observation = inside.observation
        answer.arrays, answer.others, answer.kept = spilled((answer.arrays, answer.others, arrays_kept(context.state)))
        return answer
