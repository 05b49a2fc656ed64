"""The component that records a site: each task, its result, and what each filter makes of that."""

import pickle
import re
import shlex
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.utils.task_utils import contains_lazy_download_ref, materialize_lazy_download_refs
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.executors.client_api import in_process_backend

from fltest._base.arrays import Weights
from fltest._base.seeds import derive_seed
from fltest.apps.claims import claim_of
from fltest.apps.errors import allow_stack_dumps, note_error, place_of
from fltest.apps.preloading import preload_torch
from fltest.apps.randomness import seed_globals
from fltest.checks._replay import PROBED_ROUNDS
from fltest.config.job import Job
from fltest.federation.status import CellStatus
from fltest.frameworks.nvflare.job.configs import POLL_SECONDS
from fltest.frameworks.nvflare.job.tasks import NOT_TRAINING, SLOW_IMPORTS, Script, SiteCall, answer_in, model_in
from fltest.isolation.responses import note_responses
from fltest.isolation.undo import mark_files
from fltest.records.cells import SPEC_FILE
from fltest.trace.format import Claim


class SiteRecorder(FLComponent):
    """A script that raises ends the cell at once, with its own line."""

    def __init__(self, scratch: str, uses_torch: bool) -> None:
        super().__init__()
        self._scratch, self._status = Path(scratch), CellStatus(Path(scratch))
        self._uses_torch = uses_torch
        self._site, self._received = "", Weights()
        self._busy = ExitStack()
        self._open: tuple[float, Any, bytes] | None = None
        self._call: SiteCall | None = None
        self._files = 0
        in_process_backend._RESULT_POLL_INTERVAL = POLL_SECONDS
        allow_stack_dumps(self._scratch)
        note_responses(self._scratch)
        threading.excepthook = self._note_crash

    def requires_materialized_task_result(self, task_name: str) -> bool:
        """NVFlare asks. Otherwise the arrays of an external process would pass this site by."""
        return True

    def _note_crash(self, crash: Any) -> None:
        threading.__excepthook__(crash)
        if crash.thread and "trainer" in crash.thread.name and "request to abort" not in str(crash.exc_value):
            note_error(self._status, crash.exc_value, self._site)

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        try:
            if event_type == EventType.ABOUT_TO_START_RUN:
                self._start(fl_ctx)
            elif event_type == EventType.BEFORE_TASK_EXECUTION:
                self._before(fl_ctx)
            elif event_type == EventType.AFTER_TASK_EXECUTION:
                self._after(fl_ctx)
            elif event_type == EventType.AFTER_TASK_RESULT_FILTER and self._call:
                self._call.save(self._scratch)
        except Exception as error:  # NVFlare would log it and go on, unrecorded
            note_error(self._status, error, f"{self._site} could not be recorded")
            raise

    def _start(self, fl_ctx: Any) -> None:
        """Seeded once, as the script runs on in a thread of its own between the tasks."""
        self._site = fl_ctx.get_identity_name()
        if self._uses_torch:
            preload_torch()
        seed = Job.model_validate_json((self._scratch / SPEC_FILE).read_bytes()).spec.seed
        seed_globals(derive_seed(seed, "site", self._site))
        chains = fl_ctx.get_prop(FLContextKey.RUNNER).task_result_filters.values()
        for privacy_filter in {id(one): one for chain in chains for one in chain}.values():
            if claim := _claim(privacy_filter):
                self._record_around(privacy_filter, claim)

    def _record_around(self, privacy_filter: Any, claim: Claim) -> None:
        process = privacy_filter.process

        def recorded(result: Any, fl_ctx: Any) -> Any:
            call, before = self._call, model_in(result)
            filtered = process(result, fl_ctx)
            if call and call.round <= PROBED_ROUNDS and before:
                # The built-in filters work on whatever is sent, and limit each step's share of it.
                limit = claim.element_limit and claim.element_limit * (call.answer.weight or 1)
                base = {} if call.answer.was_update or claim.is_exact else call.received
                call.passages.append(
                    (claim.model_copy(update={"element_limit": limit}), base, before, model_in(filtered))
                )
            return filtered

        privacy_filter.process = recorded

    def _before(self, fl_ctx: Any) -> None:
        task, self._call = fl_ctx.get_prop(FLContextKey.TASK_DATA), None
        if contains_lazy_download_ref(task):
            task.update(materialize_lazy_download_refs(task, fl_ctx.get_engine().get_cell()))
        number = int(re.sub(r"\D", "", self._site) or 0)
        self._busy.enter_context(self._status.training(number, self._status.open_round()))
        is_kept = self._status.open_round() <= PROBED_ROUNDS
        self._files = mark_files() if is_kept else self._files
        self._open = (
            time.perf_counter(),
            task.get_header(AppConstants.CURRENT_ROUND),
            pickle.dumps(task) if is_kept else b"",
        )
        self._received = model_in(task)

    def _after(self, fl_ctx: Any) -> None:
        assert self._open is not None
        self._busy.close()
        result, name = fl_ctx.get_prop(FLContextKey.TASK_RESULT), fl_ctx.get_prop(FLContextKey.TASK_NAME)
        answer, (start, header, task) = answer_in(result, self._received), self._open
        if name not in NOT_TRAINING and answer.arrays:
            script = self._script(fl_ctx.get_prop(FLContextKey.RUNNER).find_executor(name), name, fl_ctx)
            seconds, round = time.perf_counter() - start, self._status.open_round()
            self._call = SiteCall(self._site, round, self._received, answer, seconds, task, header, script, self._files)

    def _script(self, executor: Any, task_name: str, fl_ctx: Any) -> Script | None:
        """None unless it is a Python script on the Client API, in this process or started as `python script`."""
        if not hasattr(executor, "_build_backend_context"):
            return None
        context = executor._build_backend_context()
        folder = fl_ctx.get_prop(FLContextKey.WORKSPACE_OBJECT).get_app_custom_dir(fl_ctx.get_job_id())
        path, arguments = context.task_script_path, context.task_script_args
        if not path:
            command = context.command or []
            words = [word for word in (shlex.split(command) if isinstance(command, str) else command) if word != "-u"]
            if len(words) < 2 or "python" not in words[0] or not words[1].endswith(".py"):
                return None
            path, arguments = words[1].removeprefix("custom/"), shlex.join(words[2:])
        backend = in_process_backend.InProcessBackend()
        backend._context = context
        slow = [name for name in SLOW_IMPORTS if name in sys.modules]
        return Script(path, folder, arguments or "", backend._prepare_task_meta(fl_ctx, task_name), slow)


def _claim(privacy_filter: Any) -> Claim | None:
    names, place = {parent.__name__ for parent in type(privacy_filter).__mro__}, place_of(privacy_filter)
    if "PercentilePrivacy" in names:
        return Claim(place=place, clips=True, element_limit=float(privacy_filter.gamma), is_exact=True)
    if "SVTPrivacy" in names:  # its noise lies only on the elements that it selects
        return Claim(place=place, adds_noise=True, is_exact=True)
    return claim_of(privacy_filter, {})
