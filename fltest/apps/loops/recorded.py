"""The calls of a script's clients that were watched as they ran."""

from collections.abc import Sequence
from dataclasses import replace

from fltest.checks._replay import (
    NO_SECOND_CALL,
    Answer,
    Change,
    NoReplayError,
    Reordering,
    Setting,
)
from fltest.records.findings import Finding
from fltest.trace.trace import Call


class Recorded:
    """A script's clients as the checks use them. No call can be made again, but some were watched as they ran."""

    weight_name, weight_may_count_steps, shared_in_simulation = "the size of its data", False, None
    evaluates_in_training = starts_afresh = sites_hold_their_own_files = False

    def __init__(self) -> None:
        self.answers: dict[str, tuple[Answer, dict[str, float]]] = {}  # with the μ that each may have had

    def settings(self, call: Call) -> dict[str, Setting]:
        """Return the script's variables that are named like FedProx's μ."""
        return {name: Setting(value) for name, value in self.answers[call.id][1].items()}

    def has_state(self, call: Call) -> bool:
        """What a client keeps does not matter where nothing is replayed."""
        return False

    def reorderings(self) -> Sequence[Reordering]:
        """None were tried."""
        return ()

    def keep_inputs(self, findings: Sequence[Finding]) -> None:
        """A script is replayed from its start."""

    def replay(self, call: Call, change: Change) -> Answer:
        """Return what was seen of the call. Raises NoReplayError if anything is to be changed."""
        if replace(change, stop=None) != Change():
            raise NoReplayError(NO_SECOND_CALL)
        return self.answers[call.id][0]
