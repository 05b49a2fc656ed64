"""The component that records a site: each task and its result."""

import os
import pickle
import re
import shlex
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_component import FLComponent
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.utils.task_utils import contains_lazy_download_ref, materialize_lazy_download_refs
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.executors import task_script_runner
from nvflare.app_common.executors.client_api import in_process_backend

from fltest._base.files import write_atomically
from fltest._base.seeds import derive_seed
from fltest.apps import debugging
from fltest.apps.errors import allow_stack_dumps, note_error
from fltest.apps.preloading import preload_torch
from fltest.apps.randomness import seed_globals
from fltest.checks._replay import PROBED_ROUNDS, Answer
from fltest.config.job import Job
from fltest.federation.status import CellStatus
from fltest.frameworks.nvflare.job.configs import POLL_SECONDS
from fltest.frameworks.nvflare.job.filters import keep_filters
from fltest.frameworks.nvflare.job.peers import follow_controller, save_call
from fltest.frameworks.nvflare.job.tasks import (
    NOT_TRAINING,
    READ_AT_IMPORT,
    SLOW_IMPORTS,
    Script,
    SiteCall,
    answer_in,
    kept_calls,
    model_in,
    records_in,
    turns_file,
)
from fltest.isolation.responses import note_responses
from fltest.isolation.undo import mark_files
from fltest.records.cells import SPEC_FILE
from fltest.records.replays import CRASHED, INPUTS_FOLDER


class SiteRecorder(FLComponent):
    """A script that raises ends the cell at once, with its own line."""

    def __init__(self, scratch: str, uses_torch: bool) -> None:
        super().__init__()
        self._scratch, self._status = Path(scratch), CellStatus(Path(scratch))
        self._uses_torch = uses_torch
        self._site = ""
        self._turns: Counter[str] = Counter()  # by task
        self._trained, self._has_controller = 0, False
        self._keep_open_call: Callable[[], None] = lambda: None
        in_process_backend._RESULT_POLL_INTERVAL = POLL_SECONDS
        allow_stack_dumps(self._scratch)
        note_responses(self._scratch)
        threading.excepthook = self._note_crash
        if debugging.focus():  # pdb prints, and the script's `print` would go to NVFlare's log
            task_script_runner._enable_print_redirect = task_script_runner._disable_print_redirect = lambda: None

    def _note_crash(self, crash: Any) -> None:
        threading.__excepthook__(crash)
        if crash.thread and "trainer" in crash.thread.name and "request to abort" not in str(crash.exc_value):
            with suppress(Exception):  # a replay then runs the whole job
                self._keep_open_call()
            note_error(self._status, crash.exc_value, self._site)

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        try:
            if event_type == EventType.ABOUT_TO_START_RUN:
                self._start(fl_ctx)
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
        executors = fl_ctx.get_prop(FLContextKey.RUNNER).task_router.task_table.values()
        for executor in {id(one): one for one in executors}.values():
            if hasattr(executor, "execute_learn_task"):  # a site's own controller, which calls another executor
                self._has_controller = True
                follow_controller(executor, self._scratch)
            else:
                executor.execute = partial(self._execute, executor, executor.execute)
                # Otherwise the arrays of an external process would pass this site by.
                executor._requires_materialized_result = lambda task_name, fl_ctx: True

    def _execute(self, executor: Any, execute: Any, name: str, task: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        """Tasks are recorded here, since in a swarm they come from other sites, and no event tells of them."""
        if contains_lazy_download_ref(task):
            task.update(materialize_lazy_download_refs(task, fl_ctx.get_engine().get_cell()))
        round, is_kept = self._status.open_round(), self._trained < PROBED_ROUNDS
        received, records, header = model_in(task), records_in(task), task.get_header(AppConstants.CURRENT_ROUND)
        files, pickled = (mark_files(), pickle.dumps(task)) if is_kept else (0, b"")

        def keep_open_call() -> None:
            nothing, script = Answer(arrays={}, weight=None, metrics={}), self._script(executor, name, fl_ctx)
            given = pickled or pickle.dumps(task)
            call = SiteCall(self._site, self._trained + 1, records, received, nothing, given, header, script, files)
            call.keep_as_failing(kept_calls(self._scratch), self._scratch / INPUTS_FOLDER / CRASHED)

        self._keep_open_call = keep_open_call
        with self._status.training(int(re.sub(r"\D", "", self._site) or 0), round):
            result = execute(name, task, fl_ctx, abort_signal)
        try:
            self._turns[name] += 1
            write_atomically(turns_file(self._scratch, self._site), str(max(self._turns.values())))
            if name not in NOT_TRAINING and (answer := answer_in(result, received)).arrays:
                self._trained += 1
                script = self._script(executor, name, fl_ctx)
                call = SiteCall(self._site, self._trained, records, received, answer, pickled, header, script, files)
                if is_kept:
                    keep_filters(call, name, result, fl_ctx)
                call.save(self._scratch)
                if self._has_controller:
                    save_call(call, self._scratch)
        except Exception as error:  # NVFlare would blame the executor
            note_error(self._status, error, f"{self._site} could not be recorded")
            raise
        return result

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
        variables = {name: value for name, value in os.environ.items() if name.startswith(READ_AT_IMPORT)}
        return Script(path, folder, arguments or "", backend._prepare_task_meta(fl_ctx, task_name), slow, variables)
