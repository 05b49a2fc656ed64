"""The component that follows a job's server: the results as they arrive, and each new global model."""

import copy
import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.app_common.abstract.model import ModelLearnableKey
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.workflows.base_fedavg import BaseFedAvg

from fltest._base.arrays import Weights
from fltest._base.errors import FLTestError
from fltest._base.rounds import Reply
from fltest._base.seeds import derive_seed
from fltest.apps import debugging
from fltest.apps.errors import note_error
from fltest.apps.randomness import seed_globals
from fltest.apps.recording import RoundRecorder
from fltest.checks._replay import Answer, numbers_in
from fltest.config.job import Job
from fltest.federation.status import CellStatus
from fltest.frameworks.nvflare.job.aggregator import replay_aggregator, replay_function
from fltest.frameworks.nvflare.job.configs import POLL_SECONDS
from fltest.frameworks.nvflare.job.definitions import describe_workflow
from fltest.frameworks.nvflare.job.tasks import SiteCall, answer_in, arrays_in, call_file, is_of_next_round, model_in
from fltest.records.cells import SPEC_FILE


@dataclass
class _Result:
    call: SiteCall
    answer: Answer  # as it reached the controller, after every filter
    shareable: Any  # kept only for an aggregator of the user's


class ServerRecorder(FLComponent):
    """A controller that fires no event at the end of a round is followed by the models that its sites receive."""

    def __init__(self, scratch: str, filters_tasks: bool) -> None:
        super().__init__()
        self._filters_tasks = filters_tasks
        self._scratch, self._status = Path(scratch), CellStatus(Path(scratch))
        job = Job.model_validate_json((self._scratch / SPEC_FILE).read_bytes())
        self._recorder = RoundRecorder(job, self._scratch)
        self._results: list[_Result] = []
        self._sent: Weights = {}
        self._saved: Weights | None = None
        self._has_begun = False
        self._reported: dict[str, float] = {}
        self._own_function: tuple[Any, list[Any]] | None = None  # that a controller aggregates with, and its results
        seed_globals(derive_seed(job.spec.seed, "server"))
        if debugging.focus():  # multiprocessing has given this process an empty input
            sys.stdin = os.fdopen(os.dup(0))
        aggregate = BaseFedAvg.aggregate

        def noting(controller: Any, results: list[Any], aggregate_fn: Any = None) -> Any:
            self._own_function = aggregate_fn or controller.aggregate_fn, results
            return aggregate(controller, results, aggregate_fn)

        BaseFedAvg.aggregate = noting

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        try:
            if event_type == EventType.FATAL_SYSTEM_ERROR:
                error, reason = sys.exception(), fl_ctx.get_prop(FLContextKey.EVENT_DATA)
                note_error(self._status, error or FLTestError(f"NVFlare stopped: {reason}"))
            else:
                self._follow(event_type, fl_ctx)
        except Exception as error:  # NVFlare would log it and go on, unrecorded
            note_error(self._status, error)
            raise

    def _follow(self, event_type: str, fl_ctx: Any) -> None:
        match event_type:
            case EventType.START_WORKFLOW if hasattr(_controller(fl_ctx), "_task_check_period"):
                _controller(fl_ctx)._task_check_period = POLL_SECONDS
            case AppEventType.BEFORE_TRAIN_TASK if not self._results and self._recorder.model is None:
                self._sent = model_in(fl_ctx.get_prop(AppConstants.TRAIN_SHAREABLE))
            case EventType.BEFORE_PROCESS_SUBMISSION:
                self._add_result(fl_ctx)
            case AppEventType.BEFORE_AGGREGATION:
                self._begin(fl_ctx, can_replay=True)
            case AppEventType.AFTER_AGGREGATION:
                result = fl_ctx.get_prop(AppConstants.AGGREGATION_RESULT)
                self._reported = numbers_in(getattr(result, "metrics", None) or {})
            case AppEventType.AFTER_SHAREABLE_TO_LEARNABLE:
                self._end(fl_ctx, _global_model(fl_ctx))
            case AppEventType.AFTER_LEARNABLE_PERSIST if self._results:
                self._saved = _global_model(fl_ctx)
            case EventType.END_WORKFLOW:
                self._end(fl_ctx, self._saved)

    def _add_result(self, fl_ctx: Any) -> None:
        site, result = fl_ctx.get_peer_context().get_identity_name(), fl_ctx.get_prop(FLContextKey.TASK_RESULT)
        file = call_file(self._scratch, site)
        if (code := result.get_return_code()) != "OK":
            self._status.add_warning(f"{site} answered a task with {code}")
        if not file.exists():
            return
        call: SiteCall = pickle.loads(file.read_bytes())  # written a moment ago by the site, in a private folder
        workflow = describe_workflow(_controller(fl_ctx))
        if self._results and (workflow.is_ring or is_of_next_round(call, [one.call for one in self._results])):
            self._end(fl_ctx, call.received)
        file.unlink()
        # A difference counts from the server's own model, whatever the site was given.
        base = (self._recorder.model or self._sent) if workflow.server.sends_global_model else None
        answer = answer_in(result, base or call.received)
        if answer.arrays:
            self._results.append(_Result(call, answer, copy.deepcopy(result) if workflow.own_aggregator else None))
            self._saved = None

    def _begin(self, fl_ctx: Any, *, can_replay: bool) -> None:
        if self._has_begun or not self._results:
            return
        self._has_begun, controller = True, _controller(fl_ctx)
        workflow, results = describe_workflow(controller), sorted(self._results, key=lambda one: one.call.site)
        for one in results:  # NVFlare takes a missing count for 1
            steps = one.answer.weight if workflow.counts_steps and (one.answer.weight or 0) > 0 else 1.0
            one.answer.weight = (steps or 1.0) * workflow.site_weights.get(one.call.site, 1.0)
        replies = [Reply(one.call.site, one.answer.arrays, one.answer.weight or 0.0) for one in results]
        # What a filter makes of the model on its way, as by quantising it, is not judged.
        received = [None if self._filters_tasks else one.call.received for one in results]
        sent = self._sent or results[0].call.received
        model = self._recorder.model or sent

        function, self._own_function = self._own_function, None

        def replay(changed: Sequence[Reply], ahead: int) -> tuple[Weights, bool]:
            if function:
                return replay_function(*function, changed, model)
            shareables = {one.call.site: one.shareable for one in results}
            return replay_aggregator(
                workflow.own_aggregator, hasattr(controller, "shareable_gen"), shareables, changed, model, fl_ctx
            )

        again = replay if can_replay and (function or workflow.own_aggregator is not None) else None
        pairs = list(zip(replies, received, strict=True))
        self._recorder.begin(controller, workflow.server, sent, pairs, again, workflow.left_out)

    def _end(self, fl_ctx: Any, result: Weights | None) -> None:
        if self._results:
            self._begin(fl_ctx, can_replay=False)
            self._recorder.end(result or None)
            place = describe_workflow(_controller(fl_ctx)).server.place
            self._recorder.evaluation(
                [(one.call.site, one.answer) for one in self._results], self._reported, str(place)
            )
            self._results, self._has_begun, self._reported, self._saved = [], False, {}, None


def _controller(fl_ctx: Any) -> Any:
    runner = fl_ctx.get_prop(FLContextKey.RUNNER)
    return runner.config.workflows[runner.current_wf_index].controller


def _global_model(fl_ctx: Any) -> Weights:
    return arrays_in((fl_ctx.get_prop(AppConstants.GLOBAL_MODEL) or {}).get(ModelLearnableKey.WEIGHTS))
