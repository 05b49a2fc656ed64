"""Does a learning rate, an epoch count or a μ that reaches a client change its reply?"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from fltest._base.causes import Cause
from fltest.checks._check import ClientCheck
from fltest.checks._prober import Prober, Probes, distance, failure
from fltest.checks._replay import ReplayError
from fltest.checks.update_sent import UPDATE_NOT_SENT
from fltest.records.findings import Verdict
from fltest.trace.trace import Call

# Only names that can mean nothing but local training: `server-lr` and `finetune-epochs` may rightly have no effect.
_NAMES = {
    "rate": r"(local|client|train(ing)?)?(lr|learningrate)",
    "epochs": r"(num|n)?(local|client|train(ing)?)?epochs",
    "mu": r"(proximal|prox|fedprox)?mu",
}

SETTING_IGNORED = Cause(
    "setting_ignored",
    "A learning rate, an epoch count or a μ reaches the client, and does not change its reply.",
    "A sweep over that setting compares runs that are all the same.",
    "Pass the setting on to training.",
)


def kind_of(name: str) -> str | None:
    """Return "rate", "epochs" or "mu" if a setting's name spells one of them."""
    word = re.sub(r"[-_.]", "", name.rpartition(" ")[2].lower())
    return next((kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, word)), None)


class SettingsUsed(ClientCheck):
    """Each such setting is changed alone. It may send NaN, so it runs last."""

    order, question = 70, "settings take effect"
    hidden_by = (UPDATE_NOT_SENT,)

    def verdicts(self, calls: Sequence[Call], probes: Probes) -> Iterator[Verdict]:
        yield _check_settings(probes.on("own_train"))


def _check_settings(prober: Prober) -> Verdict:
    settings = {name: value for name, value in prober.settings.items() if kind_of(name)}
    if not settings:
        return Verdict.not_made("no learning rate, epoch count or μ reaches the client")
    effects = {name: _has_effect(prober, name, value) for name, value in settings.items()}
    if ignored := [name for name, effect in effects.items() if effect is False]:
        message = f"changing {' or '.join(ignored)} does not change the reply"
        if any(kind_of(name) == "mu" for name in ignored):
            message += "; measure the proximal term against a copy of the received weights"
        return failure(prober.call, SETTING_IGNORED, message)
    if unknown := [name for name, effect in effects.items() if effect is None]:
        return Verdict.cannot_tell(
            f"the client's own randomness hides the effect of {', '.join(unknown)}",
            "draw from the global random generators",
        )
    return Verdict.holds(f"the reply depends on {', '.join(settings)}")


def _has_effect(prober: Prober, name: str, value: float) -> bool | None:
    if kind_of(name) == "epochs":
        return _epochs_have_effect(prober, name, value)
    with suppress(ReplayError):
        changed = {name: (value / 2 or 0.01) if kind_of(name) == "rate" else value + 1.0}
        if not prober.noise and prober.differs(prober.replay(settings=changed)):
            return True
    # In a first step the proximal term is 0, whatever μ is. After that it must show.
    if kind_of(name) == "mu" and not prober.noise and prober.baseline.observation.trained.batches > 1:
        return False
    return prober.nan_reaches_reply(settings={name: math.nan})


def _epochs_have_effect(prober: Prober, name: str, value: float) -> bool | None:
    changed, baseline = {name: type(value)(2 if value == 1 else 1)}, prober.baseline
    if not prober.noise:
        return distance(prober.replay(settings=changed).arrays, baseline.arrays) > 0
    if batches := baseline.observation.trained.batches:
        return prober.replay(settings=changed).observation.trained.batches != batches
    return True if distance(prober.replay(settings={name: 0}).arrays, prober.call.received) == 0 else None
