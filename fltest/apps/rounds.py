"""The audit of the rounds that one strategy of an app aggregates, whether FLTest knows it or not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fltest._base.arrays import Weights, layout_problem, named_like
from fltest._base.rounds import Delivery, Layout, Reply, Round, usual_layout
from fltest.apps.calls import PROBED_ROUNDS, ReplayError
from fltest.apps.laws import Aggregate, Laws
from fltest.audit.auditor import Auditor
from fltest.records.findings import Audit, Finding
from fltest.strategies import STRATEGIES, Strategy
from fltest.strategies.fixed_clipping import FixedClipping
from fltest.trace.format import TRACE_VERSION, Header

_NAMES = {definition: name for name, definition in STRATEGIES.items()}
_USUAL = ("fedavg", "median", "trimmed_mean", "krum", "multi_krum")


@dataclass(frozen=True, kw_only=True)
class Server:
    """What is known of an app's strategy in one round."""

    place: str  # its class, and its file if that is the app's
    definition: Strategy | None = None  # of the framework's class that it is, or that it extends
    is_built_in: bool = False  # the framework's own code aggregates, so the definition holds
    sends_global_model: bool = False  # no code of the user's chooses what each client gets
    clients_clip: bool = False  # so it is no news that the server had nothing to clip
    trainable: Sequence[str] | None = None
    left_out: Callable[[str], object] = lambda name: False  # tensors that it is set not to aggregate


def name_of(definition: Strategy) -> str:
    """As a config would say it."""
    given = definition.model_dump(exclude_defaults=True)
    params = ", ".join(f"{key}={'true' if value is True else format(value, 'g')}" for key, value in given.items())
    return _NAMES[type(definition)] + (f"({params})" if params else "")


def written_definition(server: Server) -> str | dict[str, object]:
    """The value of `strategy` in the cell's record: the definition, or else the class."""
    if not (server.is_built_in and server.definition):
        return server.place.rpartition(", ")[2]
    name, params = _NAMES[type(server.definition)], server.definition.model_dump(exclude_defaults=True)
    return {"name": name, "params": params} if params else name


class StrategyAudit:
    """Judges the tensors that the clients send. The server may hold more, as with frozen or personal layers."""

    def __init__(self, server: Server, override: Strategy | None, model: Weights, reply: Weights) -> None:
        self._override, self.server = override, server
        self._like = {name: array for name, array in reply.items() if not server.left_out(name)}
        self.initial = self.view(model, fill=True)
        dtypes = {name: array.dtype.name for name, array in self.initial.items()}
        self.layout = usual_layout(dtypes)
        if server.trainable is not None:
            self.layout = Layout(dtypes, [name for name in server.trainable if name in dtypes])
        self.header = Header(format_version=TRACE_VERSION, dtypes=dtypes, trainable=list(self.layout.trainable))
        self.laws = None if override or server.is_built_in else Laws(server.place)
        known = override or server.definition
        others = [STRATEGIES[name]() for name in _USUAL] if self.laws else []
        definitions = [*([known] if known else []), *(one for one in others if one != known)]
        self._auditors = [(one, Auditor(one, self.initial, self.header)) for one in definitions]
        self._first = self._auditors[0]
        self._broken_laws: list[Finding] = []
        self._unjudged: dict[int, str] = {}
        self._numbers: list[int] = []

    @property
    def expected(self) -> Weights | None:
        """For the last round, if its aggregate was wrong."""
        return None if self.laws else self._first[1].expected

    def view(self, model: Weights, *, fill: bool = False) -> Weights:
        """The tensors that the clients send. With `fill`, zeros stand for those that the server has yet to get."""
        like, model = self._like, named_like(model, self._like)
        if fill:
            fits = {name for name in like if name in model and model[name].shape == like[name].shape}
            return {name: model[name] if name in fits else np.zeros_like(like[name]) for name in like}
        return {name: model[name] for name in like if name in model}

    def round(self, number: int, model: Weights, replies: Sequence[Reply], received: Sequence[Weights | None]) -> Round:
        """The round as the audit sees it, without its result."""
        views = [None if one is None else self.view(one, fill=True) for one in received]
        return Round(
            number=number,
            model=self.view(model, fill=True),
            layout=self.layout,
            replies=[replace(reply, arrays=self.view(reply.arrays)) for reply in replies],
            deliveries=[
                Delivery(client=reply.client, node=str(reply.client), told={}, received=view.copy)
                for reply, view in zip(replies, views, strict=True)
                if view is not None
            ],
        )

    def _is_uneven(self, round: Round) -> bool:
        return not self.layout.floats or any(layout_problem(reply.arrays, round.model) for reply in round.replies)

    def test_laws(self, round: Round, aggregate: Aggregate) -> None:
        """In the first rounds, and then until some reply has had an influence."""
        laws = self.laws
        if laws and not self._is_uneven(round) and (len(laws.rounds) < PROBED_ROUNDS or not laws.has_influence):
            try:
                self._broken_laws += laws.test(round, aggregate)
            except ReplayError as error:
                laws.doubts["replay"] = f"a round could not be replayed on a copy of it: {error}"

    def check(self, round: Round, server: Server) -> None:
        """Audit a round. The strategy's parameters may have changed since the last one."""
        self._numbers.append(round.number)
        if not round.result:
            self._unjudged[round.number] = "FLTest did not see the model that the server made of it"
            return
        if self.laws and self._is_uneven(round):
            self._unjudged[round.number] = "the replies are not floating-point models of one shape"
            return
        if server.definition and not self._override and type(server.definition) is type(self._first[0]):
            self._first[1].strategy = server.definition
        for auditor in dict.fromkeys(auditor for _, auditor in (self._first, *self._auditors)):
            auditor.check(replace(round, result=self.view(round.result)))
        self._auditors = [pair for pair in self._auditors if not self.laws or self._fits(pair[1].audit)]

    def _fits(self, audit: Audit) -> bool:
        is_judged = any(round not in audit.inconclusive for round in audit.error_over_bound)
        return is_judged and all(finding.stage != "aggregation" for finding in audit.findings)

    def audit(self) -> Audit:
        """The verdict so far."""
        definition, auditor = self._auditors[0] if self._auditors else self._first
        audit, place = auditor.audit.model_copy(deep=True), self.server.place
        findings, audit.finding, audit.later_findings = audit.findings, None, []
        audit.inconclusive |= self._unjudged
        if self.server.clients_clip:
            audit.warnings = [text for text in audit.warnings if FixedClipping.when_idle not in text]
        if self.laws:
            findings = self._without_definition(self.laws, audit, findings)
        elif not self._override:
            audit.notes.append(f"{place} is judged as {name_of(definition)}")
        for finding in sorted(findings, key=lambda finding: finding.round):
            if finding.stage == "delivery" and finding.cause != "stale_model" and not self.server.sends_global_model:
                warning = f"{place} sends clients other models than its aggregate; that is right only by design"
                audit.warnings += [] if warning in audit.warnings else [warning]
            elif finding.stage == "aggregation" and place not in finding.message:
                audit.add(finding.model_copy(update={"message": f"{place}: {finding.message}"}))
            else:
                audit.add(finding)
        return audit

    def _without_definition(self, laws: Laws, audit: Audit, findings: list[Finding]) -> list[Finding]:
        place, broken = self.server.place, [*self._broken_laws, *laws.final_findings()]
        held = f"{place} was held to the laws of a strategy in {len(laws.rounds)} replayed round(s)"
        if self._auditors and audit.error_over_bound:
            audit.notes.append(f"{place} is no strategy that FLTest knows; it equals {name_of(self._auditors[0][0])}")
            audit.notes += [held] if laws.rounds else []
        else:
            advice = "give its formula with --strategy (`strategy:` in a config)"
            nearest = next((one for one in findings if one.stage == "aggregation"), None)
            beside = f" (beside {name_of(self._first[0])}: {nearest.message})" if nearest else ""
            audit.warnings = [f"it equals no definition that FLTest knows{beside}; {advice}"]
            audit.error_over_bound, audit.inconclusive = {}, dict(self._unjudged)
            if laws.rounds:
                audit.laws = f"{held}; no formula was checked"
            else:
                audit.inconclusive = dict.fromkeys(self._numbers, "no formula is known, and no round could be replayed")
            findings = [one for one in findings if one.stage == "delivery" or one.cause == "non_finite"]
        audit.notes += [f"a property: {text}" for text in laws.properties.values()]
        audit.warnings += laws.doubts.values()
        seen = {(finding.round, finding.cause) for finding in broken}
        return broken + [finding for finding in findings if (finding.round, finding.cause) not in seen]
