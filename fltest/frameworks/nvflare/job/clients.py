"""A job's sites as the probes use them: the script is started afresh in a fork, and given one recorded task."""

import glob
import importlib
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from nvflare.apis.fl_constant import FLMetaKey
from nvflare.app_common.executors.task_script_runner import TaskScriptRunner
from nvflare.client.api_spec import CLIENT_API_KEY
from nvflare.client.config import ConfigKey, TransferType
from nvflare.client.in_process.api import TOPIC_GLOBAL_RESULT, TOPIC_LOCAL_RESULT, InProcessClientAPI

from fltest._base.arrays import Weights, in_kind_of
from fltest._base.errors import CannotRunError
from fltest._base.mapped import spilled
from fltest._base.seeds import derive_seed
from fltest.apps import debugging
from fltest.apps.draws import PrivacyWatch
from fltest.apps.errors import own_file
from fltest.apps.forking import in_fork, patience, replay_in_fork, rewind_files
from fltest.apps.randomness import fixed_entropy, seed_globals
from fltest.apps.recording import NO_MODEL, RoundRecorder
from fltest.apps.watching import Watch
from fltest.checks._replay import Answer, Change, Reordering, ReplayError, SeenEnough, Setting, numbers_in
from fltest.checks._settings import kind_of
from fltest.federation.status import CellStatus
from fltest.frameworks.nvflare.job.configs import with_flag
from fltest.frameworks.nvflare.job.filters import filtered
from fltest.frameworks.nvflare.job.peers import record_rounds
from fltest.frameworks.nvflare.job.tasks import SiteCall, answer_in, dxo_in, kept_calls, turns_file
from fltest.records.findings import Finding
from fltest.trace.format import MODEL
from fltest.trace.trace import Call

Task = tuple[SiteCall, Change]
FROM_ARGUMENTS = "the argument --"
_NUMERIC_FLAG = re.compile(r"(?:^|\s)--([\w-]+)[= ]\s*([-+.\de]+)(?=\s|$)")


class Sites:
    """`seconds` is how long the whole job took, which covers a script's start."""

    weight_name = FLMetaKey.NUM_STEPS_CURRENT_ROUND
    weight_may_count_steps = evaluates_in_training = starts_afresh = sites_hold_their_own_files = True
    shared_in_simulation = "files"

    def __init__(self, recorder: RoundRecorder, scratch: Path, seconds: float, seed: int) -> None:
        """Add the sites' first calls to the trace. Rounds that the server took no part in are added too."""
        self._seconds, self._seed = seconds, seed
        self._files: dict[str, Path] = {}  # by the id of the call in the trace
        self._needs_history = False
        self._inputs = recorder.inputs
        self._turns: dict[tuple[int, str], Path] = {}  # the same files, by round and site
        files = sorted(kept_calls(scratch).glob("[!.]*"))
        headers = sorted({header for file in files if isinstance(header := _loaded(file).round_header, int)})
        for file in files:
            call = _loaded(file)
            round = headers.index(call.round_header) + 1 if call.round_header in headers else call.turn
            place = (own_file(call.script.path) or call.script.path) if call.script else f"{call.site}'s executor"
            entry = call.answer.entry(call.site, "own_train", place=place, claim=call.claim)
            self._files[recorder.add_own_call(round, entry, {**call.records, MODEL: call.received}, call.answer)] = file
            self._turns[round, call.site] = file
        turns = {file.stem: int(file.read_text()) for file in turns_file(scratch, "").parent.glob("*.turns")}
        if not CellStatus(scratch).history():
            record_rounds(recorder, scratch)
        if turns and not CellStatus(scratch).history():
            why = "the sites pass models on in a way that FLTest cannot follow" if self._files else NO_MODEL
            recorder.end_without_formula(max(turns.values()), sorted(turns), why)

    def settings(self, call: Call) -> dict[str, Setting]:
        """Return the numbers in the script's arguments, and the settings of training in the task's meta."""
        recorded = _loaded(self._files[call.id])
        dxo = dxo_in(pickle.loads(recorded.task))
        settings = {name: value for name, value in numbers_in(dxo.meta if dxo else {}).items() if kind_of(name)}
        for key, text in _NUMERIC_FLAG.findall(recorded.script.arguments if recorded.script else ""):
            with suppress(ValueError):
                settings[FROM_ARGUMENTS + key] = int(text) if text.isdecimal() else float(text)
        # A script may take a setting from the server in the place of its own argument.
        delivered = {kind_of(name) for name in settings if not name.startswith(FROM_ARGUMENTS)}
        return {
            name: Setting(value)
            for name, value in settings.items()
            if not (name.startswith(FROM_ARGUMENTS) and kind_of(name) in delivered)
        }

    def has_state(self, call: Call) -> bool:
        """The script is started afresh."""
        return False

    def reorderings(self) -> Sequence[Reordering]:
        """A controller cannot be copied while it runs."""
        return ()

    def keep_inputs(self, findings: Sequence[Finding]) -> None:
        """Store the call in which each failure lies. For the server's, the job is run again."""
        for finding in findings:
            if finding.is_of_a_call and (file := self._turns.get((finding.round, str(finding.client)))):
                _loaded(file).keep_as_failing(file.parent, self._inputs / finding.cause)

    def replay(self, call: Call, change: Change) -> Answer:
        """Make the call again, as a rule without the site's filters. Each site has a seed of its own.

        A script that builds its model in its first round is given that round's task first.
        """
        if change.plant and change.plant.skips_training:
            return spilled(replay_in_fork(partial(self._filter_again, call, change), patience(self._seconds)))
        if (script := _loaded(self._files[call.id]).script) is None:
            raise ReplayError("only a Python script on NVFlare's Client API can be called again")
        os.environ.update(script.variables | dict(os.environ))
        for module in script.slow_imports:  # once, and not in each fork
            importlib.import_module(module)
        if change == Change() and not self._needs_history and _loaded(self._files[call.id]).turn > 1:
            with suppress(ReplayError):
                return self._run(call, change)
            self._needs_history = True
        return self._run(call, change)

    def _filter_again(self, call: Call, change: Change) -> Answer:
        recorded = _loaded(self._files[call.id])
        seed_globals(self._seed if change.seed is None else change.seed)
        with fixed_entropy(change.seed):
            return answer_in(filtered(recorded, pickle.loads(recorded.result), change), recorded.received)

    def _tasks(self, call: Call, change: Change) -> list[Task]:
        """Return the tasks that one run of the site's script gets, of which this call's is the last."""
        file, before = self._files[call.id], change.before
        if before and before[0].client == call.client:
            return [*self._tasks(*before), (_loaded(file), change)]
        recorded = _loaded(file)
        turns = range(1, recorded.turn) if self._needs_history else ()
        earlier = [_loaded(file.with_name(f"{turn}_{recorded.site}")) for turn in turns]
        return [*((one, Change(filters=change.filters)) for one in earlier), (recorded, change)]

    def _run(self, call: Call, change: Change) -> Answer:
        tasks, limit = self._tasks(call, change), patience(self._seconds)

        def work() -> Answer:
            if change.before and (other := change.before[0]).client != call.client:
                seed = derive_seed(self._seed, str(other.client))
                in_fork(partial(_run_script, self._tasks(*change.before), seed), limit)
            own = derive_seed(self._seed, str((change.like or call).client))
            with fixed_entropy(change.seed):
                return _run_script(tasks, own if change.seed is None else change.seed)

        rewind_files(tasks[0][0].files)
        return spilled(replay_in_fork(work, limit))


def _loaded(file: Path) -> SiteCall:
    return pickle.loads(file.read_bytes())  # written by this cell, in a private folder


def _changed_task(call: SiteCall, change: Change) -> tuple[Any, Weights]:
    """Return the call's task with the change made in it, and the model that it then holds."""
    task = pickle.loads(call.task)
    if dxo := dxo_in(task):
        for record, arrays in change.records.items():
            table = dxo.data if record == MODEL else dxo.meta[record]
            table.update({name: in_kind_of(table[name], array) for name, array in arrays.items()})
        dxo.meta.update({name: value for name, value in change.settings.items() if name in dxo.meta})
        dxo.update_shareable(task)
    task.set_header(FLMetaKey.SITE_NAME, call.site)
    return task, dict(change.records.get(MODEL, call.received))


def replay_site(file: Path, app: Path, seed: int) -> NoReturn:
    """For `fltest replay`, give a site's script its recorded tasks. It is the app's own file, and not a copy."""
    calls: list[SiteCall] = pickle.loads(file.read_bytes())  # written by an audit, in the user's private folder
    script = calls[-1].script
    assert script
    found = min(app.rglob(glob.escape(script.path)), key=lambda path: len(path.parts), default=None)
    if found is None:
        raise CannotRunError(f"{script.path} is not in the app's folder; add --from-start")
    script.folder = str(found.parents[len(Path(script.path).parts) - 1])
    os.environ.update(script.variables | dict(os.environ))
    tasks, seed = [(call, Change()) for call in calls], derive_seed(seed, "site", calls[-1].site)
    debugging.call_alone(partial(_run_script, tasks, seed, is_replay=True), calls[-1].site)


def _run_script(calls: list[Task], seed: int, *, is_replay: bool = False) -> Answer:
    """Give the script these tasks in turn, and return its answer to the last. Call it in a fork."""
    (script, change), tasks = (calls[-1][0].script, calls[-1][1]), [_changed_task(*call) for call in calls]
    assert script is not None
    for name, value in change.all_settings.items():
        if name.startswith(FROM_ARGUMENTS):
            script.arguments = with_flag(script.arguments, name.removeprefix(FROM_ARGUMENTS), value)
    # The script's own model is wanted, and not its difference from the one received.
    script.meta[ConfigKey.TASK_EXCHANGE][ConfigKey.TRANSFER_TYPE] = TransferType.FULL
    api = InProcessClientAPI(script.meta)
    api.init()
    api.data_bus.put_data(CLIENT_API_KEY, api)
    answers: list[Answer] = []
    given: set[int] = set()

    def note(topic: str, result: Any, bus: Any) -> None:
        call, made = calls[len(answers)]
        answers.append(answer_in(filtered(call, result, made) if made.filters else result, tasks[len(answers)][1]))

    api.data_bus.subscribe([TOPIC_LOCAL_RESULT], note)
    os.chdir(tempfile.mkdtemp() if is_replay else Path(script.folder).parents[2])  # the site's workspace
    sys.path.insert(0, script.folder)
    seed_globals(seed)
    send, watch = api.send, PrivacyWatch() if change.plant else Watch({})

    def give_next() -> None:
        if (place := len(answers)) not in given:
            given.add(place)
            debugging.allow_breakpoints(are_allowed=is_replay and place == len(tasks) - 1)
            (task, model), made = tasks[place], calls[place][1]
            watch.begin(model, made.plant) if isinstance(watch, PrivacyWatch) else watch.begin(model, made.stop)
            api.event_manager.fire_event(TOPIC_GLOBAL_RESULT, task)

    def asking(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """A task comes only when it is asked for, since Lightning clears the last one after it has sent its result."""
        give_next()
        return method(*arguments, **options)

    def send_and_go_on(*arguments: Any, **options: Any) -> None:
        send(*arguments, **options)
        if len(answers) == len(tasks):
            raise SeenEnough

    api.send, api.receive, api.is_running = (
        send_and_go_on,
        partial(asking, api.receive),
        partial(asking, api.is_running),
    )
    give_next()
    with suppress(SeenEnough) if is_replay else watch:  # a watch would take a debugger's place
        TaskScriptRunner(script.folder, script.path, script.arguments, redirect_print_to_log=not is_replay).run()
        raise ReplayError(f"{script.path} ended without sending a result")
    answer = answers[-1] if len(answers) == len(tasks) else Answer(arrays={}, weight=None, metrics={})
    answer.observation = watch.observation
    return answer
