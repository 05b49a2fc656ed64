"""The calls that `fltest replay` may need: kept while an audit runs, stored for its failures, and given back."""

import copy
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle

from fltest._base.arrays import Weights
from fltest._base.files import write_atomically
from fltest._base.mapped import spilled
from fltest.apps import debugging
from fltest.apps.recording import RoundRecorder
from fltest.checks._replay import PROBED_ROUNDS
from fltest.frameworks.flower.app.kept import store_tensors
from fltest.frameworks.flower.app.messages import Legacy, action_of
from fltest.records.findings import Finding
from fltest.records.replays import CRASHED


@dataclass
class TapedCall:
    """One call as it reached a node, outside its mods."""

    client: int
    round: int
    action: str
    seed: int
    node_config: dict[str, Any]
    message: Any
    state: Any
    name: str = ""  # of its reply's file
    reply: Any = None
    is_own: bool = False  # it got through the mods to the client's own function


class Tape:
    """It holds the first rounds and those that failed in files. The open round shares its bytes with the server."""

    def __init__(self, recorder: RoundRecorder) -> None:
        self._recorder, self._calls = recorder, list[TapedCall]()
        self._recent: list[TapedCall] = []  # of the open round, unless they are in files already
        self._counts: Counter[int] = Counter()
        self._open: TapedCall | None = None
        self._has_crashed = False
        self.has_masks = False  # a masked reply fits only the keys of its own run

    def begin(self, call: TapedCall) -> TapedCall:
        """Note a call before it is made, as the client may change its message and its state."""
        if self._recent and call.round > self._recent[0].round:
            self.end_round()
        self._counts[call.client] += 1
        name = f"reply {call.client} {self._counts[call.client]}"
        self._open = replace(call, name=name, message=copy.deepcopy(call.message), state=copy.deepcopy(call.state))
        return self._open

    def end(self, reply: Any, *, is_own: bool) -> None:
        """Note the reply to the call that has begun."""
        call = self._open
        assert call
        call.reply, call.is_own, self._open = copy.deepcopy(reply), is_own, None
        store_tensors(call.state, spilled)
        if is_own:  # the trace has its tensors already
            self._hold(call, self._recorder.held)
        else:
            self._recent.append(call)

    def end_round(self) -> None:
        """Free the open round's memory. Its calls go to files if they may be needed."""
        failed = {finding.round for finding in self._recorder.first_findings}
        for call in self._recent:
            if call.round in failed or call.round <= PROBED_ROUNDS:
                self._hold(call, spilled)
        self._recent = []

    def _hold(self, call: TapedCall, store: Callable[[Weights], Weights]) -> None:
        for message in (call.message, call.reply):
            if isinstance(message, Legacy) or (hasattr(message, "has_content") and message.has_content()):
                store_tensors(message, store)
        self._calls.append(call)

    def keep(self, findings: Sequence[Finding]) -> None:
        """Store the call in which each failure lies, or else the replies that its server got."""
        for finding in findings:
            own = [
                one
                for one in (*self._calls, *self._recent)
                if (one.round, one.client, one.action) == (finding.round, finding.client, finding.action or "train")
            ]
            if own and finding.is_of_a_call:
                self._store(finding.cause, replace(next((one for one in own if one.is_own), own[-1]), reply=None))
            else:
                self._keep_replies(finding.round)

    def keep_crash(self) -> None:
        """Store what led up to an error. Call it before that is noted, which ends the cell."""
        if self._has_crashed or debugging.focus():
            return
        self._has_crashed = True
        if self._open:
            self._store(CRASHED, self._open)
        else:
            self._keep_replies(self._recorder.number)
        self.keep(self._recorder.first_findings)

    def _keep_replies(self, round: int) -> None:
        for call in () if self.has_masks else (*self._calls, *self._recent):
            if _is_answered(call.round, round) and not (self._recorder.inputs / call.name).exists():
                self._store(call.name, replace(call, message=None, state=None))

    def _store(self, name: str, call: TapedCall) -> None:
        with suppress(Exception):  # a legacy client may return any object; a replay then makes the call itself
            write_atomically(self._recorder.inputs / name, cloudpickle.dumps(copy.deepcopy(call)))


def _is_answered(round: int, failing: int) -> bool:
    """A late failure's clients train up to its round, since the replies in between are gone and they have state."""
    return round == failing or round < failing <= PROBED_ROUNDS + 1


def _loaded(name: str) -> TapedCall | None:
    file = debugging.recorded(name)
    return pickle.loads(file.read_bytes()) if file else None  # written by an audit, in the user's private folder


def failing_call() -> TapedCall | None:
    """In a replay, return the call that failed, if the failure lies in one."""
    return _loaded(focus.cause) if (focus := debugging.focus()) else None


def recorded_reply(call: TapedCall, message: Any) -> Any:
    """In a replay, return what the client replied to this call in the audit, if that is to be used."""
    focus = debugging.focus()
    taped = focus and _is_answered(call.round, focus.round) and _loaded(call.name)
    if not taped or taped.action != action_of(message):
        return None
    metadata = vars(getattr(taped.reply, "metadata", taped))
    metadata.update({name: message.metadata.message_id for name in metadata if "reply_to" in name})
    return taped.reply
