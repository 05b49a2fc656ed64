"""Writing the rounds that were recovered from a script as its trace."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fltest._base.arrays import Weights, only
from fltest._base.rounds import ClientId, Recovered, Reply
from fltest.apps.loops.recorded import Recorded
from fltest.apps.loops.roster import Roster
from fltest.apps.loops.rounds import NOT_SEEN, Group, Rounds, counted_turns, mix_of
from fltest.apps.loops.turns import Sight, Turn, marks_of, own_name
from fltest.apps.recording import RoundRecorder
from fltest.checks._observation import Observation
from fltest.checks._replay import PROBED_ROUNDS, Answer, SeenEnough
from fltest.config.job import Job
from fltest.strategies._definition import Work
from fltest.trace.format import MODEL, SERVER, Server

MOST_OBSERVED = 8  # turns of each of the first rounds
RECORDER = "add the three calls of fltest.Recorder, and audit its trace"


class Recording:
    """Listens to the hooks. It stops the script after the rounds that were asked for."""

    def __init__(self, job: Job, scratch: Path, place: str) -> None:
        self._recorder, self._rounds, self.clients = RoundRecorder(job, scratch), Rounds(self._add_round), Recorded()
        self._wanted = job.spec.num_rounds if "num_rounds" in job.spec.stated else None
        self._server = Server(
            place=place,
            definition=None,
            claims_definition=False,
            sends_global_model="strategy" in job.spec.stated,
            is_recovered=True,
        )
        self._run = object()
        self.roster = Roster()
        self._evaluations: list[Observation] = []
        self._lines: set[tuple[str, ...]] = set()  # that have trained for an aggregate
        self._held: list[Group] = []  # until it is known that the script is a federation
        self.problem: str | None = None  # why it cannot be followed
        self.is_stopped = False
        self.turns = 0

    @property
    def done(self) -> int:
        """How many rounds have been recorded."""
        return self._recorder.number - 1

    @property
    def wants_observation(self) -> bool:
        """Whether the next turn is one of the first of the first rounds."""
        return self._rounds.begun <= PROBED_ROUNDS and len(self._rounds.open.turns) < MOST_OBSERVED

    def add_turn(self, turn: Turn) -> None:
        """Hear of a turn. Raises SeenEnough, now and at each later one, when the script is to stop."""
        if not (self.is_stopped or self.problem):
            if turn.data.is_counted:
                turn.data = self.roster.same_rows(turn.data)
            self.turns += 1
            self._rounds.add_turn(turn)
        if self.is_stopped or self.problem:
            raise SeenEnough

    def add_sight(self, sight: Sight) -> None:
        """Hear of a model that was used after the last turn."""
        if not (self.is_stopped or self.problem):
            self._rounds.add_sight(sight)

    def add_evaluation(self, observation: Observation) -> None:
        """Hear what was seen inside a pass that trained nothing."""
        self._evaluations.append(observation)

    def give_up(self, reason: str) -> None:
        """Hear that the script cannot be followed."""
        self.problem = self.problem or reason

    def finish(self) -> None:
        """Record the last round, and all evaluations as one call of the server's."""
        if not (self.is_stopped or self.problem):
            self._rounds.finish()
        if self.done and (seen := self._evaluations):
            whole = Observation(
                evaluated=seen[0].evaluated, evaluations=[rows for one in seen for rows in one.evaluations]
            )
            whole.wrong_losses = [remark for one in seen for remark in one.wrong_losses]
            answer = Answer(arrays={}, weight=None, metrics={}, observation=whole)
            entry = answer.entry(SERVER, "own_evaluate", place=self._server.place)
            self.clients.answers[self._recorder.add_own_call(1, entry, {}, answer)] = answer, {}

    def _add_round(self, group: Group) -> None:
        """Centralised training has turns too, so nothing is recorded until some round has several clients."""
        if self._lines and not group.result and self._lines.isdisjoint(turn.stack for turn in group.turns):
            return  # other code than that of the rounds, such as a last fine-tuning
        self._lines.update(turn.stack for turn in group.turns if group.result)
        self._held.append(group)
        has_many = len({turn.data.mark for turn in group.turns}) > 1 or len(group.turns) > 1
        if not self.done and not (has_many and (group.result or (len(self._held) > 1 and not group.is_chain))):
            self._held = self._held[-2:]
            if self._wanted and self._rounds.begun > self._wanted + 2:
                self.problem = self.why_not()
            return
        for held in self._held if self.done or not group.result else [group]:
            if not self.is_stopped:
                self._record(held)
                self.is_stopped = self.done == self._wanted
        self._held = []

    def why_not(self) -> str:
        """Return why no round was recorded."""
        if any(group.is_chain for group in self._held):
            return "each client goes on from the one before it, and no mean of their models was seen"
        if self._held and len(self._held[-1].turns) > 1:
            return f"a round of {len(self._held[-1].turns)} turns was seen, but {self._held[-1].why}"
        return f"{self.turns} turn(s) of training were seen, and no round in which several clients train"

    def _record(self, group: Group) -> None:
        turns = counted_turns(group) if group.result else group.turns
        ids = self.roster.add_round(group, turns)
        if self._recorder.number <= PROBED_ROUNDS:
            are_twins = len({turn.data.mark for turn in turns}) == 1
            for turn, client in zip(turns, ids, strict=True):
                if are_twins or client == self.roster.ids[turn.data.mark]:
                    self._add_own_call(client, turn, group.result)
        names = list(group.result)
        if names and all(turn.sent.keys() >= {*names} for turn in turns):
            self._add_aggregation(group, turns, ids)
        else:
            self.roster.add_unjudged(group)
            self._recorder.end_unjudged(self._server, ids, group.why, has_formula=group.why == NOT_SEEN)
        if group.is_last_of_run or not names:
            self._run = object()

    def _add_own_call(self, client: ClientId, turn: Turn, result: Weights) -> None:
        """Only the model that is aggregated is the client's reply."""
        shared = next(iter(result or turn.start))
        prefix = shared.removesuffix(own_name(shared))
        if observation := turn.observations.get(prefix):
            start, sent = (
                {own_name(name): one for name, one in model.items() if name == prefix + own_name(name)}
                for model in (turn.start, turn.sent)
            )
            answer = Answer(arrays=sent, weight=turn.data.size, metrics={}, observation=observation)
            entry = answer.entry(client, "own_train", place=turn.place)
            self.clients.answers[self._recorder.add_own_call(self._recorder.number, entry, {MODEL: start}, answer)] = (
                answer,
                turn.mus,
            )

    def _add_aggregation(self, group: Group, turns: Sequence[Turn], ids: Sequence[ClientId]) -> None:
        names, replies = list(group.result), []
        for turn, client in zip(turns, ids, strict=True):
            steps = Work(len(turn.rates), 0, min(turn.momentum, 0.999), 0).effective_steps
            extras = {"steps": np.array(steps)} if steps else {}
            replies.append((Reply(client, only(turn.sent, names), turn.data.size, extras), only(turn.start, names)))
        server = self._server.model_copy(update={"trainable": [name for name in names if name in turns[0].trainable]})
        told: dict[str, float] = {"batch_size": turns[0].data.batch_size} if turns[0].data.batch_size else {}
        self._recorder.begin(self._run, server, only(turns[0].start, names), replies, told=told)
        doubt = _doubt(group, turns, is_claimed=server.sends_global_model)
        self._recorder.end(group.result, unseen=doubt, recovered=self._facts(group, turns, ids))

    def _facts(self, group: Group, turns: Sequence[Turn], ids: Sequence[ClientId]) -> Recovered:
        result, members = marks_of(group.result), [turn.data.member for turn in turns if turn.data.member]
        trained = [name for name in result if name in turns[0].trainable]

        def whose(marks: dict[str, int]) -> ClientId | None:
            models = {SERVER: result} | {client: turn.ends for turn, client in zip(turns, ids, strict=True)}
            return next(
                (key for key, one in models.items() if all(marks.get(name) == one[name] for name in trained)), None
            )

        sets = [sight.data.member for sight, _ in group.evaluations if sight.data]
        passes = {(sight.data and sight.data.mark) for sight, _ in group.evaluations}
        is_one_model = len({tuple(marks.values()) for _, marks in group.evaluations}) == 1
        taken_over = [
            (client, turn) for turn, client in zip(turns, ids, strict=True) if turn.momentum_of in self.roster.ids
        ]
        return Recovered(
            population=max((len(member.sizes) for member in members), default=None),
            sizes=sorted({*self.roster.sizes.values(), *(size for member in members for size in member.sizes if size)}),
            last=ids[-1],
            has_one_module=len({turn.module for turn in turns}) == 1,
            aliases=turns[-1].aliases,
            reset=group.reset,
            reset_parameters=[name for name in group.reset if name in turns[0].trainable],
            momentum=[(self.roster.ids[turn.momentum_of], client) for client, turn in taken_over][:1],
            evaluated=[whose(marks) for _, marks in group.evaluations],
            test_sets=[(one.number, len(one.sizes)) if one and one.are_distinct else None for one in sets],
            repeated_set=hash(passes.pop()) if len(passes) == 1 and sets and is_one_model else None,
            training_place=turns[0].place,
            evaluation_place=next((sight.place for sight, _ in group.evaluations[::-1]), None),
        )


def _doubt(group: Group, turns: Sequence[Turn], *, is_claimed: bool) -> str | None:
    """Return why a departure from the formula could be FLTest's own misreading."""
    mix, sizes = mix_of(group.result, turns), np.array([turn.data.size for turn in turns], float)
    if mix.is_exact and sizes.all():
        gap = np.abs(mix.shares * sizes.sum() / sizes - 1).max()
        if 2e-4 < gap < 0.02 and np.ptp(mix.shares) > 1e-4:
            return (
                "its weights are within 2% of the sizes of the clients' loaders, so it may count their rows otherwise"
            )
    if not (is_claimed and any(turn.data.is_counted for turn in turns)):
        return None
    is_mean, ordered = abs(mix.shares.sum() - 1) < 1e-3, np.sort(sizes) / sizes.sum()
    is_plain = mix.used.sum() == 1 or np.ptp(mix.shares) < 1e-4 or np.allclose(np.sort(mix.shares), ordered, atol=1e-4)
    if mix.is_exact and (is_plain or not is_mean):
        return None
    return "without a DataLoader or a list of shards, FLTest is not sure of the clients' turns and sizes"
