"""Laws that need no formula, tested by giving a copy of the strategy a recorded round with one thing changed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fltest._base.arrays import Weights, flatten, is_finite, layout_problem, map_floats, update_of
from fltest._base.rounds import Reply, Round
from fltest.apps.calls import ReplayError
from fltest.apps.forking import patience, replay_in_fork
from fltest.apps.randomness import seed_globals
from fltest.records.findings import Finding
from fltest.strategies._precision import coarsest

MOST_REPLIES = 8  # that are each tested for their influence


class Replayed(NamedTuple):
    """What the strategy made of some replies."""

    model: Weights
    modified_inputs: bool


Aggregate = Callable[[Sequence[Reply]], Replayed]


class Laws:
    """Gathers, over the rounds that it is given, the strategy's `properties`: laws that it may rightly break."""

    def __init__(self, place: str, *, needs_copy: bool = True) -> None:
        self.place = place
        self.needs_copy = needs_copy  # of the process for each trial, as aggregating changes the strategy
        self.properties: dict[str, str] = {}
        self.doubts: dict[str, str] = {}
        self.rounds: list[int] = []
        self.has_influence = False

    def test(self, round: Round, aggregate: Aggregate) -> list[Finding]:
        """Call it before the real aggregation. Raises ReplayError if the round as recorded cannot be replayed."""
        with np.errstate(all="ignore"):
            findings = list(_Trial(self, round, aggregate).findings())
        self.rounds.append(round.number)
        self.has_influence |= bool(findings)  # a trial that ends at a broken law has not looked for it
        return findings

    def final_findings(self) -> list[Finding]:
        """What only all the rounds together can show."""
        if not self.rounds or self.has_influence:
            return []
        message = f"{self.place}: the new model does not depend on the replies; return their aggregate"
        return [Finding(round=self.rounds[0], stage="aggregation", cause="replies_ignored", message=message)]


class _Trial:
    def __init__(self, laws: Laws, round: Round, aggregate: Aggregate) -> None:
        self._laws, self._round, self._aggregate = laws, round, aggregate
        self._replies = list(round.replies)
        self._plain = self._run(self._replies)
        self._floats = round.layout.floats
        models = [round.model, *(reply.arrays for reply in self._replies)]
        size = max(np.linalg.norm(np.nan_to_num(flatten(one, self._floats), posinf=0, neginf=0)) for one in models)
        self._rounding = (len(models) + 3) * coarsest(round).epsilon * size

    def _run(self, replies: Sequence[Reply], seed: int = 0) -> Replayed:
        def work() -> Replayed:
            seed_globals(seed)
            return self._aggregate(replies)

        return replay_in_fork(work, patience(0)) if self._laws.needs_copy else work()

    def _try(self, what: str, replies: Sequence[Reply]) -> Weights | None:
        try:
            return self._run(replies).model
        except ReplayError as error:
            self._laws.doubts.setdefault(what, f"it could not be tried on {what}: {error}")
            return None

    def _gap(self, first: Weights, second: Weights) -> float:
        if any(name not in one or one[name].shape != first[name].shape for name in self._floats for one in (second,)):
            return np.inf
        # Not where the model has an infinity, such as a mask's: a NaN there would differ even from itself.
        steps = [update_of(first[name], second[name])[np.isfinite(self._round.model[name])] for name in self._floats]
        return float(np.linalg.norm(np.concatenate(steps)))

    def _is_close(self, first: Weights, second: Weights) -> bool:
        """A server optimizer may magnify rounding, so a small share of its step is allowed too."""
        return self._gap(first, second) <= self._rounding + 1e-3 * self._gap(self._plain.model, self._round.model)

    def _finding(self, cause: str, message: str) -> Finding:
        message = f"{self._laws.place}: {message}"
        return Finding(round=self._round.number, stage="aggregation", cause=cause, message=message)

    def findings(self) -> Iterator[Finding]:
        result, round = self._plain.model, self._round
        if problem := layout_problem({name: result[name] for name in result if name in round.model}, round.model):
            yield self._finding("wrong_layout", f"in the new global model, {problem[1]}")
            return
        yield from self._types_are_kept()
        if self._plain.modified_inputs:
            yield self._finding("inputs_modified", "it changes the arrays that it is given; work on a copy")
        if not self._stays_finite(result):
            yield self._finding("non_finite", "the clients sent finite values, and the new model is not finite")
            return
        is_random = self._gap(self._run(self._replies, seed=1).model, result) > self._rounding
        is_seeded = not is_random or self._gap(self._run(self._replies).model, result) <= self._rounding
        if is_random:
            self._laws.properties["random"] = "its result is random"
        if is_seeded:
            ignored = self._replies_without_influence()
            yield from () if is_random else self._key_order_does_not_matter()
            yield from () if is_random else self._order_does_not_matter(selects=bool(ignored))
        else:
            self._laws.has_influence = True
            self._laws.doubts["influence"] = "its own random generator hides the influence and order of replies"
        yield from self._identical_replies(is_random=is_random)

    def _stays_finite(self, result: Weights) -> bool:
        inputs = [self._round.model, *(reply.arrays for reply in self._replies)]
        clean = [name for name in self._floats if all(np.isfinite(one[name]).all() for one in inputs)]
        return is_finite({name: result[name] for name in clean if name in result})

    def _types_are_kept(self) -> Iterator[Finding]:
        for name in self._floats:
            sent, found = self._replies[0].arrays[name].dtype, self._plain.model[name].dtype
            if not np.can_cast(sent, found) and not np.can_cast(self._round.model[name].dtype, found):
                yield self._finding("dtype_changed", f"it turns {name} from {sent} into {found}; keep its type")
                return
            if found not in (sent, self._round.model[name].dtype):
                self._laws.properties.setdefault("type", f"it turns {name} from {sent} into {found}")

    def _reversed(self, reply: Reply) -> Reply:
        """With the opposite update, and a little more, so that an update of zero changes too."""
        model = self._round.model
        return replace(
            reply, arrays=map_floats(reply.arrays, lambda name, one: one - 3 * update_of(one, model[name]) + 1e-3)
        )

    def _replies_without_influence(self) -> list[Reply]:
        def moves(changed: Sequence[Reply]) -> bool:
            replies = [self._reversed(one) if any(one is c for c in changed) else one for one in self._replies]
            result = self._try("a changed reply", replies)
            return result is None or self._gap(result, self._plain.model) != 0

        tested = [reply for reply in self._replies if reply.weight]
        tested = tested[: MOST_REPLIES // 2] + tested[MOST_REPLIES // 2 :][-MOST_REPLIES // 2 :]
        ignored = [reply for reply in tested if not moves([reply])]
        self._laws.has_influence |= len(ignored) < len(tested) or moves(self._replies)
        if ignored:
            clients = ", ".join(str(reply.client) for reply in ignored)
            message = f"in round {self._round.number}, client {clients} had no influence, as under robust selection"
            self._laws.properties.setdefault("selection", message)
        return ignored

    def _key_order_does_not_matter(self) -> Iterator[Finding]:
        names = list(self._round.layout.dtypes)
        if any(list(reply.arrays) != names for reply in self._replies):
            ordered = [replace(one, arrays={name: one.arrays[name] for name in names}) for one in self._replies]
            result = self._try("keys in the model's order", ordered)
            if result is not None and not self._is_close(self._plain.model, result):
                message = "a reply whose keys come in another order gives another model; pair tensors by name"
                yield self._finding("key_order_dependent", message)

    def _order_does_not_matter(self, *, selects: bool) -> Iterator[Finding]:
        replies, distinct = self._replies, [self._plain.model]
        orders = [replies[start:] + replies[:start] for start in range(1, min(len(replies), MOST_REPLIES))]
        for order in [replies[::-1], *(orders if selects else orders[:1])]:
            result = self._try("another order", order)
            if result is not None and not any(self._is_close(one, result) for one in distinct):
                distinct.append(result)
        # Two replies that are each other's nearest can tie. Where the position decides, each order gives its own.
        if selects and 1 < len(distinct) < min(len(replies), MOST_REPLIES):
            self._laws.properties["tie"] = "the order of the replies decides a tie"
        elif len(distinct) > 1:
            message = "the same replies in another order give another model; tell clients by their id, not their place"
            yield self._finding("order_dependent", message)

    def _identical_replies(self, *, is_random: bool) -> Iterator[Finding]:
        factors = []
        for what, model in (("identical replies", self._replies[0].arrays), ("unchanged replies", self._round.model)):
            result = self._try(what, [replace(reply, arrays=model) for reply in self._replies])
            if result is None or self._gap(model, result) <= self._rounding:
                continue
            if not self._stays_finite(result):
                yield self._finding("non_finite", f"{what} make the model non-finite; guard its divisions against zero")
                return
            if not is_random:
                message = "identical replies do not give that model back, as with momentum, a server rate or clipping"
                self._laws.properties["step"] = message
            sent, found = (np.nan_to_num(flatten(one, self._floats), posinf=0, neginf=0) for one in (model, result))
            factor = float(found @ sent / (sent @ sent)) if sent.any() else 1.0
            if abs(factor - 1) > 0.02 and np.linalg.norm(found - factor * sent) <= self._rounding * max(1, factor):
                factors.append(factor)
        if len(factors) == 2 and np.isclose(factors[0], factors[1], rtol=1e-3):
            message = f"identical replies give {factors[0]:.4g} times that model; its weights must sum to 1"
            yield self._finding("weights_not_normalised", message)
