"""Does a client's reply depend on the global model that it receives?"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from fltest._base.arrays import float_names, is_positional, layout_problem, update_norm
from fltest._base.causes import Cause
from fltest.checks._check import ClientCheck
from fltest.checks._prober import Prober, Probes, all_nan, distance, failure
from fltest.checks._replay import ReplayError
from fltest.checks.update_sent import UPDATE_NOT_SENT
from fltest.records.findings import Verdict
from fltest.trace.trace import Call

GLOBAL_MODEL_IGNORED = Cause(
    "global_model_ignored",
    "A client's reply does not depend on the model that it received.",
    "Each client trains alone, so nothing is federated.",
    "Load the received weights into the model that is trained, in every round, before training.",
)


class ModelUsed(ClientCheck):
    """It may send NaN, which can stay in an app's global variables, so it runs late."""

    order, question = 50, "the global model is used"
    hidden_by = (UPDATE_NOT_SENT,)

    def verdicts(self, calls: Sequence[Call], probes: Probes) -> Iterator[Verdict]:
        yield _check_model_used(probes.on("own_train"))


def _check_model_used(prober: Prober) -> Verdict:
    model, baseline = prober.call.received, prober.baseline
    if not float_names(model):
        return Verdict.not_made("the client received no model")
    if baseline.was_update:  # subtracting the model received leaves its rounding, and its NaN, in any reply
        rounding = 1e-3 * update_norm(prober.other_model, model, float_names(model))
        is_used = distance(prober.answer_to_other_model.arrays, baseline.arrays) > 5 * prober.noise + rounding
        if not is_used and prober.noise:
            return Verdict.cannot_tell("the client's own randomness is larger than the effect of another model")
    else:
        is_used = False
        with suppress(ReplayError):
            is_used = not prober.noise and prober.differs(prober.answer_to_other_model)
        is_used = is_used or prober.nan_reaches_reply(all_nan(model))
    if is_used:
        return Verdict.holds("another model gives another reply")
    has_other_names = layout_problem(baseline.arrays, model) and not is_positional(model)
    hint = "; its tensors have other names than the server's" if has_other_names else ""
    return failure(prober.call, GLOBAL_MODEL_IGNORED, f"the reply does not depend on the model received{hint}")
