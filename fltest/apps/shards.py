"""The clients' data: is it their own, and does their weight count it?"""

from collections.abc import Sequence

from fltest.apps.calls import Answer, Call
from fltest.apps.prober import Prober, distance
from fltest.records.findings import Verdict


def _rows(answer: Answer) -> set[int]:
    """The examples that it trained on. A plain array is taken for them only if its length is the weight."""
    seen = answer.observation
    return seen.trained.rows or (seen.rows if max(seen.lengths, default=0) == answer.weight else set())


def check_own_data(prober: Prober, calls: Sequence[Call]) -> Verdict:
    """Two clients are given one model and one seed."""
    if prober.baseline.has_no_data:
        return Verdict("SKIP", "the clients hold no data that FLTest can see")
    if prober.call.has_state:  # personal layers would make the replies differ on any data
        prober = Prober(prober.clients, min(calls, key=lambda call: (call.round, call.client != prober.call.client)))
    own, first = prober.call, prober.baseline
    others = [call for call in calls if call.round == own.round and call.client != own.client]
    if not others:
        return Verdict("SKIP", "only one client trained in the round")
    # A twin is likeliest among the clients of the same weight.
    other = min(others, key=lambda call: (call.answer.weight != own.answer.weight, call.answer.weight or 0))
    second = prober.clients.replay(other, own.received, {}, own.seed)
    who, rows = f"clients {own.client} and {other.client}", (_rows(first), _rows(second))
    same_rows = len(rows[0]) > 1 and rows[0] == rows[1]
    if same_rows or not distance(first.arrays, second.arrays):
        message = f"{who} train on the same data"
        if prober.clients.sites_hold_their_own_files and first.observation.is_whole_public_dataset:
            warning = f"{message}, a whole public dataset; that is right only if each real site holds its own files"
            return Verdict("SKIP", "a mistake cannot be told from a demonstration", warning=warning)
        return Verdict("FAIL", f"{prober.place}: {message}; choose the shard by the client's own id", "same_data")
    if prober.noise and first.weight == second.weight and not (all(rows) and rows[0] == _rows(prober.repeat)):
        return Verdict("INCONCLUSIVE", "the client's own randomness hides whether its data differs")
    return Verdict("PASS", f"{who} reply differently to one model and seed")


def check_example_count(prober: Prober, evaluation: Call | None) -> Verdict:
    """The weight against what went through the model."""
    answer, clients = prober.baseline, prober.clients
    weight, seen, name = answer.weight, answer.observation, clients.weight_name
    if answer.has_no_data:
        return Verdict("SKIP", "the clients hold no data that FLTest can see")
    if weight is None:
        return Verdict("SKIP", "no weight is sent", warning=f"the clients send no {name}, so all count the same")
    if not seen.trained.batches:
        return _check_against_arrays(prober, weight, evaluation)
    trained = seen.trained
    examples = next(iter(sorted(seen.training_sets)), len(trained.rows))
    if weight in {*seen.training_sets, trained.count, len(trained.rows)}:
        return Verdict("PASS", f"{name} is {weight:g}, the examples that client {prober.call.client} trains on")
    said = f"{prober.place}: {name} is {weight:g}"
    fix = f"the client trains on {examples} examples, so send that number"
    epochs = max(1, round(trained.count / max(1, len(trained.rows))))
    if weight in {*seen.loader_batches, trained.batches, trained.batches / epochs}:
        if clients.weight_may_count_steps:
            return Verdict("PASS", f"{name} is {weight:g}, the steps that client {prober.call.client} takes")
        return Verdict("FAIL", f"{said}, the number of batches; {fix}", "wrong_example_count")
    if any(weight == epochs * size for size in seen.training_sets):  # a last small batch may be dropped
        return Verdict("PASS", f"{name} is {weight:g}, the examples times the epochs")
    if weight in seen.other_sets or _is_size_of_test_set(prober, weight, evaluation):
        return Verdict("FAIL", f"{said}, the size of the test set; {fix}", "wrong_example_count")
    return Verdict("INCONCLUSIVE", f"{name} is {weight:g}, and the client trained on {examples} examples")


def _is_size_of_test_set(prober: Prober, weight: float, evaluation: Call | None) -> bool:
    seen = prober.baseline.observation
    tested = [seen.evaluated]
    if evaluation and evaluation.answer.weight == weight:
        tested.append(Prober(prober.clients, evaluation).baseline.observation.evaluated)
    return any(weight in (one.count, len(one.rows)) and one.rows.isdisjoint(seen.trained.rows) for one in tested)


def _check_against_arrays(prober: Prober, weight: float, evaluation: Call | None) -> Verdict:
    """Without torch, nothing shows which array is trained on. So this can confirm a count, and never refute one."""
    lengths, name = prober.baseline.observation.lengths, prober.clients.weight_name
    may_be_test_set = len(lengths) > 1 and evaluation is not None and evaluation.answer.weight == weight
    if weight == max(lengths, default=0) and not may_be_test_set:
        return Verdict("PASS", f"{name} is {weight:g}, the length of client {prober.call.client}'s data")
    held = (
        f"arrays of length {', '.join(map(str, sorted(lengths)[-4:]))}" if lengths else "no array that FLTest can see"
    )
    return Verdict(
        "INCONCLUSIVE", f"{name} is {weight:g}; the client holds {held}, and no torch module shows their use"
    )
