"""Measuring the clipping and the noise that a client's filters put on its whole update. Flower calls them mods."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from fltest._base.arrays import Weights, digest, is_finite, layout_problem, only
from fltest._base.causes import LOST_PRIVACY, Cause
from fltest.checks._claimed import (
    CLIPPED,
    FRESH,
    NOISED,
    Sized,
    bound_verdict,
    claimed_deviations,
    deviations_for,
    mechanism_fields,
    named,
    noise_verdict,
)
from fltest.checks._leaks import leaking_fields
from fltest.checks._observation import Plant
from fltest.checks._private_client import PrivateClient
from fltest.checks._prober import listed
from fltest.checks._promises import promises_of
from fltest.checks._release import (
    QUIET,
    Bound,
    Meter,
    Noise,
    bare_noise,
    canary,
    minus,
    moved,
    norm_of,
    start_of,
)
from fltest.checks._replay import Answer, Change, ReplayError
from fltest.records.findings import Verdict
from fltest.records.privacy import Promise
from fltest.trace.format import Claim
from fltest.trace.trace import Call

RAW_UPDATE_LEAKED = Cause(
    "raw_update_leaked",
    "The update also leaves the client without its noise, in another field of the reply.",
    LOST_PRIVACY,
    "Send nothing that is computed from the weights before the noise.",
)
NO_LEAK = "no raw update is sent"
FILTER_TRIES, TRAINING_TRIES = 64, 4  # releases for an attack; one of the second kind trains for an epoch
LARGE_MODEL = 2_000_000  # values; a filter is then tried as seldom as training


class InFilters:
    """A mechanism in a client's filters. They are handed canaries, and nothing is trained."""

    def __init__(self, client: PrivateClient, claim: Claim) -> None:
        self.client, self.claim, self.call, self.fail = client, claim, client.call, client.fail_at(claim.place)
        self.base = Change(filters="privacy")

    def start_in(self, call: Call) -> Weights:
        """Return what the update of a call is counted from. NVFlare's own filters take any reply for an update."""
        start = start_of(call.arrays, call.received)
        is_whole = self.claim.takes_reply_for_update and not call.entry.was_update
        return {name: 0 * array for name, array in start.items()} if is_whole else start

    def planted(self, call: Call, update: Weights, change: Change) -> Change:
        """Return the change under which that is the call's update. Training may seed, so a fresh client does train."""
        plant = Plant(reply=moved(self.start_in(call), update), skips_training=not change.is_afresh)
        return replace(change, plant=plant, filters=change.filters or self.base.filters)

    def answer(self, call: Call, change: Change) -> Answer:
        """Make a call again."""
        change = replace(change, settings=self.base.settings | change.settings)
        return self.client.clients.replay(call, self.client.in_turn(call, change))

    def update_in(self, call: Call, change: Change) -> Weights:
        """Return the update that leaves the client."""
        start, sent = only(self.start_in(call), self.start), self.answer(call, change).arrays
        if layout_problem({name: sent[name] for name in start if name in sent}, start):
            raise ReplayError("it changes the tensors' names or shapes")
        if not is_finite(update := minus(sent, start)):
            raise ReplayError("it answers a made-up update with values that are not finite")
        return update

    @cached_property
    def start(self) -> Weights:
        """The tensors that depend on the data, as the update finds them."""
        return self.start_in(self.call)

    @property
    def _size(self) -> int:
        return sum(one.size for one in self.start.values())

    @property
    def tries(self) -> int:
        """How many releases an attack may make."""
        return FILTER_TRIES if self._size < LARGE_MODEL else TRAINING_TRIES

    @cached_property
    def meter(self) -> Meter:
        """What measures the mechanism."""

        def release(update: Weights, seed: int) -> Weights:
            return self.update_in(self.call, self.planted(self.call, update, Change(seed=seed)))

        limit = self.claim.clip_norm or (self.claim.element_limit or 0) * math.sqrt(self._size)
        unit = limit or norm_of(minus(self.call.arrays, self.start)) or 1.0
        return Meter(release, self.start, unit, self.tries, [only(self.call.received, self.start)])

    @cached_property
    def noise(self) -> Noise:
        """The noise on the update."""
        return self.meter.noise(may_be_sparse=bool(self.claim.selection))

    def bound(self, claimed_deviation: float) -> Bound:
        """Measure how far an update can move what is sent."""
        return self.meter.bound(self.noise, claimed_deviation)

    def raw_and_sent(self) -> tuple[Weights, Answer]:
        """Return a model before the noise, and all that the server then gets."""
        raw = only(self.call.arrays, self.start)
        return raw, self.answer(self.call, Change(plant=Plant(reply=raw, skips_training=True), filters="all"))

    def _draw(self, call: Call, change: Change) -> Weights:
        start = only(self.start_in(call), self.start)
        quiet = canary(start, QUIET * self.meter.unit)
        release = minus(self.update_in(call, self.planted(call, quiet, change)), quiet)
        return bare_noise(release, [only(call.received, start), quiet], self.noise.deviation())

    def _leak(self) -> Verdict:
        if not self.tries:
            return Verdict.not_made("only a torch model shows the update as it was before its noise")
        raw, answer = self.raw_and_sent()
        if fields := leaking_fields(answer.others, raw, self.start, self.noise.deviation()):
            return self.fail(RAW_UPDATE_LEAKED, f"the update is also sent without noise, in {listed(fields)}")
        return Verdict.holds(f"none of the reply's {len(answer.others)} other field(s) holds the update without noise")

    def verdicts(self) -> Iterator[Verdict]:
        """Yield the verdicts on the mechanism, and note it for the accountant if they hold."""
        claim, count = self.claim, len(self.client.others) + 1
        bound = self.bound(max(claimed_deviations(claim, claim.clip_norm), default=0))
        claimed, bounded = deviations_for(claim, bound), bound_verdict(bound, claim, self.noise.deviation(), self.fail)
        if not claim.selection:
            yield named(CLIPPED, bounded)
            if bounded.status == "FAIL":
                return
        if not claim.adds_noise:
            return
        if claim.selection:
            yield named(NOISED, self._sparse())
            return
        factors = (1.0,) if claim.is_exact else (1.0, count**-0.5)  # each may add its share of a secure sum's noise
        sized = self.sized(claimed, factors, bound)
        yield named(NOISED, sized.verdict)
        if self.noise.deviation() > self.noise.rounding:
            yield named(FRESH, self.client.freshness(self._draw, self.noise.deviation(), self.fail))
            yield named(NO_LEAK, self._leak())
        if bounded.status == "PASS":
            self._note(sized, bound)

    def sized(self, claimed: list[float], factors: tuple[float, ...], bound: Bound) -> Sized:
        """Judge the size of the noise."""
        return noise_verdict(self.noise, self.claim, claimed, self.fail, factors)

    def promises(self) -> list[Promise]:
        """Return the ε that the client states."""
        return promises_of(self.client.own_calls, [], self.claim, is_accounted=False)

    def _note(self, sized: Sized, bound: Bound) -> None:
        if not (fields := mechanism_fields(sized, self.noise, bound, self.claim)):
            return
        if sized.factor < 1:
            fields |= {"multiplier": fields["multiplier"] / sized.factor, "observer": "outsider"}
        elif self.tries:
            fields |= {"separation": self.meter.attack(self.noise), "canaries": self.tries}
        known = {"place": self.claim.place, "unit": "client", "observer": "server", "promises": self.promises()}
        self.client.add_mechanism(**known | fields)

    def _sparse(self) -> Verdict:
        """The sparse vector technique noises only the values that it selects, so its own numbers give its ε."""
        assert self.claim.selection
        epsilon, values, for_values = self.claim.selection
        first, second = (self.meter.release(self.meter.quiet, seed) for seed in (0, 1))
        if digest(first) == digest(second):
            return noise_verdict(replace(self.noise, rounding=math.inf), self.claim, [], self.fail).verdict
        self.client.add_mechanism(
            **{"place": self.claim.place, "unit": "client", "observer": "server", "noise": "laplace"},
            **{"multiplier": values / for_values, "releases": values, "selection": epsilon, "covers_replacement": True},
        )
        return Verdict.not_made("its noise lies only on the values that it selects, so its ε is from its own numbers")
