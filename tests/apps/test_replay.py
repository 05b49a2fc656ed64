"""`fltest replay`, as a user types it after a failure, with a debugger's commands on its standard input."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import FIXTURES, NUMPY_APP, command, edited_copy, failures

from fltest.records.replays import MOST_KEPT, keep_inputs

APPS = FIXTURES / "apps"
TRAINS = "    trained = descend("
SAYS = "    print('training', context.node_config['partition-id'], message.content['config']['server-round'])\n"
NOT_SENT = {"ArrayRecord(trained)": "ArrayRecord(received)"}
UNWEIGHTED = {"weights=counts)": "weights=counts[::-1])"}


@pytest.fixture
def replay(cell, tmp_path):
    """Edits the app that was audited last, and replays its failure."""

    def run(*words, edits=None, typed=""):
        (nothing := tmp_path / "nothing").mkdir(exist_ok=True)
        edited_copy(nothing, tmp_path / "my app", edits or {})
        return command(tmp_path, "replay", cell.folder, *words, typed=typed)

    return run


def undone(edits):
    return {new: old for old, new in edits.items()}


def test_the_printed_command_makes_one_call_on_its_recorded_inputs_and_tells_when_it_is_mended(tmp_path):
    late = "    assert message.content['config']['server-round'] < 5 or not context.node_config['partition-id']\n"
    counts = "    context.state['n'] = MetricRecord({'n': context.state.get('n', {'n': 0})['n'] + 1})\n"
    folder = edited_copy(NUMPY_APP, tmp_path / "my app", {"client.py": {TRAINS: SAYS + counts + late + TRAINS}})
    token = "hunter2hunter2"
    (folder / "pyproject.toml").write_text((folder / "pyproject.toml").read_text() + 'api-token = "none"\n')
    audit = command(folder, "audit", ".", "--rounds", 6, "--run-config", f"api-token={token}")
    (words,) = map(shlex.split, re.findall(r"replay: fltest (.*)", audit.stdout))
    assert not any(token.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())

    asked = "p 'state', context.state['n']['n'], context.run_config['api-token']\nq\n"
    done = command(folder, *words, "--pdb", typed=asked)
    assert (done.returncode, re.findall(r"training \d \d", done.stdout)) == (1, ["training 1 5"])
    assert f"('state', 5, '{token}')" in done.stdout
    assert "crash is still there\n    client 1: client.py, line 34, in train: AssertionError" in done.stdout

    (folder / "client.py").write_text((folder / "client.py").read_text().replace(late, "    open('new', 'w')\n"))
    done = command(folder, *words)
    assert (done.returncode, "crash is gone" in done.stdout, (folder / "new").exists()) == (0, True, False)


def test_a_breakpoint_stops_in_the_failing_call_alone_and_a_mended_check_is_made_again(app, replay):
    (cause,) = failures(app(NUMPY_APP, {"client.py": NOT_SENT}))
    done = replay(edits={"client.py": {TRAINS: SAYS + "    breakpoint()\n" + TRAINS}}, typed="p len(y[0])\nc\n")
    assert (done.returncode, done.stdout.count("training "), "(Pdb) 8\n" in done.stdout) == (1, 1, True)
    assert f"{cause} is still there" in done.stdout
    assert replay(typed="q\n").returncode == 130
    done = replay(cause, edits={"client.py": undone(NOT_SENT)}, typed="c\n")
    assert (done.returncode, f"{cause} is gone" in done.stdout) == (0, True)


def test_an_aggregation_gets_the_recorded_replies_and_no_client_trains(app, replay):
    edits = {"strategies.py": UNWEIGHTED, "client.py": {TRAINS: SAYS + TRAINS}}
    record = app(NUMPY_APP, edits, run_config={"strategy": "Rule(mean)"}, strategy="fedavg")
    done = replay("--pdb", typed="p sorted(one.content['metrics']['num-examples'] for one in replies)\nc\n")
    assert (done.returncode, "training" in done.stdout, "(Pdb) [40, 65]" in done.stdout) == (1, False, True)
    assert f"{record.audit.finding.cause} is still there\n    round 1, aggregation" in done.stdout


def test_a_late_rounds_replies_are_kept_once_it_has_failed(app, replay):
    late = {"        layers = zip(*models": "        counts **= server_round != 5\n        layers = zip(*models"}
    edits = {"strategies.py": late, "client.py": {TRAINS: SAYS + TRAINS}}
    app(NUMPY_APP, edits, run_config={"strategy": "Rule(mean)"}, strategy="fedavg", num_rounds=8)
    done = replay()
    assert (done.returncode, set(re.findall(r"training \d (\d)", done.stdout))) == (1, set("1234"))


def test_a_failure_is_not_called_gone_when_its_check_cannot_be_made(app, replay):
    app(NUMPY_APP, {"client.py": NOT_SENT})
    done = replay(edits={"server.py": {"    chosen.start(": "    1 / 0\n    chosen.start("}})
    assert (done.returncode, "is gone, as the app now stops: server.py" in done.stderr) == (2, True)
    assert "has no failure other; it has " in replay("other").stderr


def test_a_crash_that_needs_earlier_calls_is_still_there_although_its_call_alone_ends(app, replay):
    app(
        NUMPY_APP,
        {
            "client.py": {
                "app = Client": "SEEN = []\napp = Client",
                TRAINS: f"    SEEN.append([0][len(SEEN)])\n{TRAINS}",
            }
        },
    )
    done = replay()
    assert (done.returncode, "did not stop; --from-start shows this error" in done.stdout) == (1, True)


def test_a_servers_crash_is_gone_once_the_client_that_caused_it_is_mended(app, replay):
    misnamed = {'({"num-examples": len(x)})}': '({"n": len(x)})}'}
    app(NUMPY_APP, {"client.py": misnamed})
    done = replay(edits={"client.py": undone(misnamed)})
    assert (done.returncode, "stopped on its old inputs alone" in done.stdout) == (0, True)


@pytest.mark.parametrize(
    ("strategy", "place"),
    [
        ("Loop()", "start"),
        ("Stale()", "configure_train"),
        ("FedAvg(evaluate_metrics_aggr_fn=plain_mean)", "plain_mean"),
    ],
)
def test_pdb_stops_in_the_part_of_the_server_that_fails(app, replay, strategy, place):
    app(NUMPY_APP, {"strategies.py": UNWEIGHTED}, run_config={"strategy": strategy}, strategy="fedavg")
    assert re.search(rf"> .*strategies.py\(\d+\){place}\(\)", replay("--pdb", typed="q\n").stdout)


def test_without_the_recorded_inputs_the_app_runs_up_to_the_failing_round(app, replay):
    stops = "    assert message.content['config']['server-round'] < 2\n"
    app(NUMPY_APP, {"client.py": {TRAINS: SAYS + stops + TRAINS}}, num_rounds=9)
    shutil.rmtree(Path(os.environ["XDG_STATE_HOME"], "fltest"))
    done = replay(edits={"client.py": {stops: "    breakpoint()\n"}}, typed="c\nc\n")
    assert (done.returncode, done.stdout.count("training "), done.stdout.count("(Pdb)")) == (0, 4, 2)


def test_only_the_latest_runs_inputs_are_kept_and_only_their_user_can_read_them(tmp_path):
    for number in range(MOST_KEPT + 2):
        (source := tmp_path / "inputs").mkdir()
        keep_inputs(source, tmp_path / "replays" / str(number))
        os.utime(tmp_path / "replays" / str(number), (number, number))
    keep_inputs(source, tmp_path / "replays" / "5")  # this run has passed
    assert {int(one.name) for one in (tmp_path / "replays").iterdir()} == set(range(2, MOST_KEPT + 2)) - {5}
    assert (tmp_path / "replays").stat().st_mode & 0o77 == 0


def test_an_audit_loads_no_debugger_whose_modules_would_hide_the_apps_own(app, tmp_path):
    (source := edited_copy(NUMPY_APP, tmp_path / "source", {})).joinpath("code.py").write_text("RATE = 0.2")
    assert app(source, {"server.py": {"import strategies": "import strategies\nfrom code import RATE"}}).error is None


def test_a_folder_that_is_no_audit_is_refused(tmp_path):
    done = command(tmp_path, "replay", ".")
    assert (done.returncode, "holds no app's audit" in done.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{"command": "python main.py"}, {"command": "python server.py", "client": "python client.py {i}"}],
    ids=["simulation", "programs"],
)
def test_a_legacy_script(app, replay, keys):
    wrong = {"return [w - config": "return [w - 0 * config"}
    cause = failures(app(APPS / "scripts", {"sites.py": wrong}, **keys))[0]
    done = replay(cause, edits={"sites.py": {"(w,) = parameters": "(w,) = parameters; breakpoint()"}}, typed="p w\nc\n")
    assert (done.returncode, done.stdout.count("(Pdb) array([1., 1., 1., 1.])")) == (1, 1)
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_plain_script_runs_from_its_start(app, replay, tmp_path):
    (source := tmp_path / "source").mkdir()
    shutil.copy(APPS / "loop.py", source)
    wrong = {"            optimizer.zero_grad()\n": "            pass\n"}
    (cause,) = failures(app(source, {"loop.py": wrong}, command="python loop.py"))
    done = replay("--pdb", typed="c\n")
    assert (done.returncode, "loop.py" in done.stdout, f"{cause} is still there" in done.stdout) == (1, True, True)
    assert replay(edits={"loop.py": undone(wrong)}).returncode == 0


@pytest.mark.slow
def test_an_nvflare_sites_script_gets_its_recorded_task(app, replay):
    sends = "    flare.send("
    stops = "    assert (site, received.current_round) != (2, 1)\n"
    app(APPS / "numpy_job", {"client.py": {sends: stops + sends}})
    done = replay("--pdb", typed="p site, received.current_round\nq\n")
    assert (done.returncode, "(Pdb) (2, 1)" in done.stdout) == (1, True)
    done = replay(edits={"client.py": {stops: "    breakpoint()\n"}}, typed="p site, received.current_round\nc\n")
    assert (done.returncode, done.stdout.count("(Pdb) (2, 1)")) == (0, 1)


@pytest.mark.slow
def test_an_nvflare_aggregator_is_reached_by_running_the_job(app, replay):
    own = {"parts = {}": "parts = OWN_PARTS", "n_clients=2": "n_clients=3"}
    cause = app(APPS / "numpy_job", {"job.py": own}).audit.finding.cause
    stop = {"    def aggregate_model(self):\n": "    def aggregate_model(self):\n        breakpoint()\n"}
    done = replay(cause, edits={"parts.py": stop}, typed="p self.mean.shape\nc\n")
    assert (done.returncode, done.stdout.count("(Pdb) (300,)")) == (1, 1)
