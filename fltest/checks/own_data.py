"""Does each client train on data of its own?"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from fltest._base.causes import Cause
from fltest.checks._check import ClientCheck
from fltest.checks._prober import Prober, Probes, distance, failure
from fltest.checks._replay import Answer
from fltest.checks.update_sent import UPDATE_NOT_SENT
from fltest.records.findings import Verdict
from fltest.trace.trace import Call

MOST_CLIENTS = 16  # each costs one more call

SAME_DATA = Cause(
    "same_data",
    "Two clients train on the same examples.",
    "The experiment has less data and less skew than it claims.",
    "Choose the shard by the client's own id.",
)


class OwnData(ClientCheck):
    """The clients of one round are all given one model and one seed, and each pair is compared."""

    order, question = 20, "each client has its own data"
    hidden_by = (UPDATE_NOT_SENT,)

    def verdicts(self, calls: Sequence[Call], probes: Probes) -> Iterator[Verdict]:
        prober, training = probes.on("own_train"), [call for call in calls if call.entry.kind == "own_train"]
        if prober.baseline.has_no_data:
            yield Verdict.not_made("the clients hold no data that FLTest can see")
            return
        if prober.clients.has_state(prober.call):  # personal layers would make the replies differ on any data
            first = min(training, key=lambda call: (call.round, call.client != prober.call.client))
            prober = Prober(prober.clients, first)
        own = prober.call
        others = list(
            {call.client: call for call in training if call.round == own.round and call.client != own.client}.values()
        )
        # A twin is likeliest among the clients of one weight.
        weights = Counter(call.entry.weight for call in (own, *others))
        others = sorted(others, key=lambda call: (weights[call.entry.weight] == 1, call.entry.weight or 0))[
            : MOST_CLIENTS - 1
        ]
        probes.used = [own, *others]
        answers = [(call, prober.clients.replay(call, own.received, {}, own)) for call in others]
        yield _compare(prober, sorted([(own, prober.baseline), *answers], key=lambda pair: training.index(pair[0])))


def _rows(answer: Answer) -> set[int]:
    """Return the examples that it trained on. A plain array is taken for them only if its length is the weight."""
    seen = answer.observation
    return seen.trained.rows or (seen.rows if max(seen.lengths, default=0) == answer.weight else set())


def _compare(prober: Prober, answers: list[tuple[Call, Answer]]) -> Verdict:
    if len(answers) < 2:
        return Verdict.not_made("only one client trained in the round", "give --nodes 2 or more")
    has_steady_rows, is_hidden = _rows(prober.baseline) == _rows(prober.repeat) if prober.noise else True, False
    for (call, first), (other, second) in itertools.combinations(answers, 2):
        rows = _rows(first), _rows(second)
        if (len(rows[0]) > 1 and rows[0] == rows[1]) or not distance(first.arrays, second.arrays):
            if first.weight == second.weight == 0:
                continue  # neither has any data
            message = f"clients {call.client} and {other.client} train on the same data"
            if prober.clients.sites_hold_their_own_files and first.observation.is_whole_public_dataset:
                warning = f"{message}, a whole public dataset; that is right only if each real site holds its own files"
                return Verdict.not_made("a mistake cannot be told from a demonstration", warning=warning)
            return failure(other, SAME_DATA, message)
        is_hidden |= bool(prober.noise) and first.weight == second.weight and not (all(rows) and has_steady_rows)
    if is_hidden:
        return Verdict.cannot_tell(
            "the client's own randomness hides whether its data differs", "draw from the global random generators"
        )
    return Verdict.holds(f"no two of {len(answers)} clients reply alike to one model and seed")
