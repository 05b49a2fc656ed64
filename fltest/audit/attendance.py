"""Participation: who trained."""

from collections import Counter
from collections.abc import Sequence

from fltest._base.arrays import layout_problem
from fltest._base.rounds import ClientId, Delivery, Round
from fltest.records.findings import Finding


def missing_round(round: int, num_rounds: int) -> Finding:
    """The finding of a federation that ended before this round."""
    message = f"the round never finished: the run ended after {round - 1} of {num_rounds} rounds"
    return Finding(round=round, stage="participation", cause="round_missing", message=message)


def check_participation(round: int, deliveries: Sequence[Delivery], drawn: Sequence[ClientId] | None) -> Finding | None:
    """Whether every client that was drawn trained exactly once."""
    calls = Counter(delivery.node for delivery in deliveries)
    if repeated := [delivery for delivery in deliveries if calls[delivery.node] > 1]:
        message = f"client {repeated[0].client} trained {calls[repeated[0].node]} times"
        return Finding(round=round, stage="participation", cause="client_repeated", message=message)
    if uninvited := [one.client for one in deliveries if drawn is not None and one.client not in drawn]:
        message = f"client {uninvited[0]} trained, and was not drawn"
        return Finding(round=round, stage="participation", cause="client_not_drawn", message=message)
    if drawn is not None and len(calls) != len(drawn):
        present = {delivery.client for delivery in deliveries}
        absent = ", ".join(str(client) for client in drawn if client not in present)
        message = f"{len(calls)} of {len(drawn)} clients trained; missing: {absent}"
        return Finding(round=round, stage="participation", cause="client_missing", message=message)
    return None


def check_replies(round: Round) -> Finding | None:
    """Whether every reply has the model's tensors."""
    for reply in round.replies:
        if problem := layout_problem(reply.arrays, round.model):
            message = f"in client {reply.client}'s reply, {problem[1]}"
            return Finding(
                round=round.number, stage="participation", cause="wrong_layout", message=message, tensor=problem[0]
            )
    return None
