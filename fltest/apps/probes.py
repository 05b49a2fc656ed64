"""The checks of an app's clients, in order. Each needs no knowledge of the app."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fltest._base.arrays import float_names, is_positional, layout_problem, named_like, update_norm
from fltest._base.rounds import is_usual_buffer
from fltest.apps.calls import Call, Clients, Observation, ReplayError
from fltest.apps.evaluation import check_evaluation_uses_model
from fltest.apps.prober import Prober, all_nan, distance
from fltest.apps.settings import check_settings
from fltest.apps.shards import check_example_count, check_own_data
from fltest.apps.unsent import check_state_sent
from fltest.isolation.protection import NO_PROTECTION, allows_made_up_inputs
from fltest.records.findings import Check, Verdict

UPDATE_SENT, MODEL_USED = "the update is sent", "the global model is used"
OWN_DATA, SETTINGS_USED = "each client has its own data", "settings take effect"
EXAMPLE_COUNT, STATE_SENT = "the weight counts the examples", "all that changes is sent"
EVALUATION = "evaluation uses the model"


def probe_clients(clients: Clients, training: Sequence[Call], evaluations: Sequence[Call]) -> Iterator[Check]:
    """A check for each mistake. One that follows from another is not reported twice."""
    try:
        prober = _prober(clients, [call for call in training if float_names(call.answer.arrays)])
    except ReplayError as error:
        if training and (idle := _check_update_sent(training, Observation(), clients.place(training[0]))).cause:
            yield Check.of(UPDATE_SENT, idle)
        yield Check.of("the clients can be probed", Verdict("INCONCLUSIVE", str(error)))
        return
    sent = Check.of(UPDATE_SENT, _check_update_sent(training, prober.baseline.observation, prober.place))
    yield sent
    evaluation = next((call for call in evaluations if call.client == prober.call.client), None)
    hidden = Verdict("SKIP", "no update is sent, which would hide it")

    def unless_hidden(check: Callable[..., Verdict], *arguments: Any) -> Verdict:
        return hidden if sent.cause else _judged(partial(check, prober, *arguments))

    # Those that may send NaN come last, as it can stay in an app's global variables.
    yield Check.of(OWN_DATA, unless_hidden(check_own_data, training))
    yield Check.of(EXAMPLE_COUNT, unless_hidden(check_example_count, evaluation))
    yield Check.of(STATE_SENT, unless_hidden(check_state_sent, training))
    yield (model_used := Check.of(MODEL_USED, unless_hidden(_check_model_used)))
    if clients.evaluates_in_training and prober.baseline.metrics and not model_used.cause:
        yield Check.of(EVALUATION, _judged(partial(check_evaluation_uses_model, prober)))
    elif evaluations:
        yield Check.of(EVALUATION, _judged(lambda: check_evaluation_uses_model(_prober(clients, evaluations))))
    yield Check.of(SETTINGS_USED, unless_hidden(check_settings))


def _judged(check: Callable[[], Verdict]) -> Verdict:
    try:
        return check()
    except ReplayError as error:
        return Verdict("INCONCLUSIVE", f"a probe did not finish: {error}")


def _prober(clients: Clients, calls: Sequence[Call]) -> Prober:
    """On a light client of the second round, where state and a trained model show; else of the first."""
    if not allows_made_up_inputs():
        raise ReplayError(f"no probe was made: {NO_PROTECTION}")
    problem = "no client replied with floating-point arrays"
    for round in sorted({call.round for call in calls}, reverse=True):
        own = sorted((call for call in calls if call.round == round), key=lambda call: call.answer.weight or math.inf)
        moving = [call for call in own if distance(call.answer.arrays, call.received)] or own
        try:
            prober = Prober(clients, moving[(len(moving) - 1) // 2])
            if math.isfinite(prober.noise) and _is_healthy(prober):
                return prober
            problem = "the client's replies are not finite, or change their shapes"
        except ReplayError as error:
            problem = f"a recorded call could not be made again: {error}"
    raise ReplayError(problem)


def _is_healthy(prober: Prober) -> bool:
    return not any(np.isnan(prober.baseline.arrays[name]).any() for name in float_names(prober.baseline.arrays))


def _is_unchanged(call: Call, observation: Observation) -> bool:
    """BatchNorm's statistics move with each forward pass, also when the optimizer holds another model."""
    sent, received = call.answer.arrays, named_like(call.received, call.answer.arrays)
    moved = [name for name in sent if not np.array_equal(sent[name], received.get(name, ()))]
    if not observation.trained.batches:
        return not moved
    if not any(tensor.has_changed for tensor in observation.tensors if tensor.is_parameter):
        return len(set(moved) & set(float_names(sent))) <= sum(tensor.has_changed for tensor in observation.tensors)
    return all(is_usual_buffer(name) or name not in float_names(sent) for name in moved)


def _check_update_sent(calls: Sequence[Call], observation: Observation, place: str) -> Verdict:
    idle = [call for call in calls if _is_unchanged(call, observation)]
    if len(idle) < len(calls):
        names = ", ".join(dict.fromkeys(str(call.client) for call in idle))
        warning = f"client {names} sent back the model that it received" if idle else None
        return Verdict("PASS", f"{len(calls) - len(idle)} of {len(calls)} replies hold an update", warning=warning)
    fix = "send the weights as they are after training, and build the optimizer on the model that is sent"
    if any(tensor.has_changed and tensor.is_parameter for tensor in observation.tensors):
        fix = "training did change the model, so read its weights after training, and send those"
    elif observation.trained.batches:
        fix = "training changed no parameter, so build the optimizer on the model that is sent, and call its step()"
    return Verdict("FAIL", f"{place}: each reply has the weights that were received; {fix}", "update_not_sent")


def _check_model_used(prober: Prober) -> Verdict:
    model, baseline = prober.call.received, prober.baseline
    if not float_names(model):
        return Verdict("SKIP", "the client received no model")
    if baseline.was_update:  # subtracting the model received leaves its rounding, and its NaN, in any reply
        rounding = 1e-3 * update_norm(prober.other_model, model, float_names(model))
        is_used = distance(prober.answer_to_other_model.arrays, baseline.arrays) > 5 * prober.noise + rounding
        if not is_used and prober.noise:
            return Verdict("INCONCLUSIVE", "the client's own randomness is larger than the effect of another model")
    else:
        is_used = False
        with suppress(ReplayError):
            is_used = not prober.noise and prober.differs(prober.answer_to_other_model)
        is_used = is_used or prober.nan_reaches_reply(all_nan(model))
    if is_used:
        return Verdict("PASS", "another model gives another reply")
    fix = "load the received weights into the model that is trained, in every round, before training"
    if layout_problem(baseline.arrays, model) and not is_positional(model):
        fix += "; its tensors have other names than the server's"
    return Verdict(
        "FAIL", f"{prober.place}: the reply does not depend on the model received; {fix}", "global_model_ignored"
    )
