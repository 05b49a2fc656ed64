"""An audited app changes no file of the user's, and what FLTest makes up reaches no service."""

import http.server
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from fixtures.vandal import WAYS
from helpers import BIN, FIXTURES, NUMPY_APP, edited_copy

from fltest import read_report

TRAIN, SAVE = "    received = message", '        np.savez(f"round_'
USER = 4242
IS_ROOT = os.geteuid() == 0 and Path("/proc/self/uid_map").read_text().split()[2] != "1"
HAS_OVERLAY = not subprocess.run(["unshare", "--mount", *["--map-root-user"] * (not IS_ROOT), "true"]).returncode
needs_overlay = pytest.mark.skipif(not HAS_OVERLAY, reason="needs a mount namespace")
needs_root = pytest.mark.skipif(not (IS_ROOT and HAS_OVERLAY), reason="needs root, to become another user")
MEANS = [pytest.param("nothing", id="overlay", marks=needs_overlay), pytest.param("overlay", id="landlock")]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "user" / "home").mkdir(parents=True)
    return tmp_path / "user"


def make_app(folder, in_training="pass", in_aggregation="pass"):
    edits = {
        "client.py": {
            TRAIN: f"    {in_training}\n{TRAIN}",
            "import numpy": "import os, pathlib, urllib.request, numpy",
        },
        "strategies.py": {SAVE: f"        {in_aggregation}\n{SAVE}", "import threading": "import os, threading"},
        "pyproject.toml": {"FedAvg()": "Checkpointing()", "rounds = 3": "rounds = 2"},
    }
    return edited_copy(NUMPY_APP, folder / "app", edits)


def fltest(folder, *words, who="self", lacking="nothing", **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    return subprocess.run(
        [sys.executable, FIXTURES / "machine.py", who, lacking, BIN / "fltest", *words],
        cwd=folder,
        env=env | {"HOME": str(folder / "home"), "REAL": str(folder), "no_proxy": "*"} | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )


def snapshot(*folders):
    paths = (path for folder in folders for path in folder.rglob("*"))
    return {
        path: (path.lstat().st_mode, path.is_file() and (path.read_bytes(), path.lstat().st_ctime_ns))
        for path in paths
        if not {"reports", ".cache"} & set(path.parts)
    }


@pytest.mark.parametrize("lacking", MEANS)
@pytest.mark.parametrize("who", ["self", pytest.param("ordinary", marks=needs_root)])
def test_no_way_of_writing_changes_a_byte_outside(folder, who, lacking):
    spoil = "__import__('vandal').spoil()"
    app = make_app(folder, spoil, f"server_round == 1 and {spoil}")
    shutil.copy(FIXTURES / "vandal.py", app)
    (app / "linked").symlink_to("../store")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        for place in ("app/own", "app/beside", "above", "store", "home/kept", "absolute", shared):
            (folder / place / "tree").mkdir(parents=True)
            for name in (*WAYS, "unspoilt", "tree/leaf"):
                (folder / place / name).write_text("precious")
        for path in (folder, *folder.rglob("*"), Path(shared), *Path(shared).rglob("*")) if who == "ordinary" else ():
            # As on a cluster, where a project's files belong to a group that is not the user's first.
            os.lchown(path, USER, USER - ("above" in path.parts or "own" in path.parts))
        before = snapshot(folder, Path(shared))
        done = fltest(folder, "audit", "app", who=who, lacking=lacking, SHARED=shared)
        assert snapshot(folder, Path(shared)) == before
    assert (done.returncode, done.stdout.splitlines()[-2:-1]) == (0, ["PASS: 8 PASS, 1 SKIP"]), (
        done.stdout + done.stderr
    )
    assert "in 2 replayed round(s)" in done.stdout
    worked = set(re.findall(r"worked: (.*)", (folder / "reports/app_audit/cell.log").read_text()))
    places = ["own", "beside", "above", "linked", "home", *(["absolute", "memory"] if lacking == "nothing" else [])]
    ways = WAYS.keys() - ({"through_an_open_file"} if lacking == "overlay" else set())  # that one is the real file
    assert {f"{place} {way}" for place in places for way in ways} - worked == set()


def test_a_write_that_landlock_refuses_is_no_failure_of_the_app(folder):
    make_app(folder, "np.save(os.environ['REAL'] + '/model.npy', 1)")
    done = fltest(folder, "audit", "app", lacking="overlay")
    assert (done.returncode, list(folder.glob("**/*.npy")), list(folder.glob("reports/*.json"))) == (2, [], [])
    assert f"FLTest did not let it change {folder}/model.npy" in done.stderr


def test_without_the_kernels_help_nothing_is_made_up(folder):
    log = "print({}, file=open(os.environ['REAL'] + '/calls', 'a'))"
    app = make_app(folder, log.format("'train'"), log.format("'aggregate'"))
    before = snapshot(app)
    done = fltest(folder, "audit", "app", lacking="both")
    assert (folder / "calls").read_text().split() == ["train", "train", "aggregate"] * 2
    assert (done.returncode, snapshot(app)) == (0, before)
    assert "[? INCONCLUSIVE] the clients can be probed: no probe was made: this system offers neither" in done.stdout


def test_a_hunt_gives_a_users_strategy_its_inputs_only_where_files_are_safe(folder):
    (folder / "mine.py").write_text(
        "import pathlib\n"
        "from flwr.serverapp.strategy import FedAvg\n"
        "class Mine(FedAvg):\n"
        "    def aggregate_train(self, *given):\n"
        "        pathlib.Path(__file__).with_name('model').write_text('spoilt')\n"
        "        return super().aggregate_train(*given)\n"
    )
    (folder / "model").write_text("precious")
    words = ["hunt", "--implementation", "mine.py:Mine", "--strategy", "fedavg", "--rounds", "3"]
    refused = fltest(folder, *words, lacking="both")
    assert (refused.returncode, "no hunt was made" in refused.stdout) == (2, True), refused.stdout + refused.stderr
    if HAS_OVERLAY:
        fltest(folder, *words)
        assert read_report(folder / "reports/hunt_hunt.json").runs[0].audit.hunt.ordinary.passed
    assert (folder / "model").read_text() == "precious"


@pytest.fixture
def service():
    """A server on loopback that notes each request. Every file that it has is 10,000 bytes."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", "10000")
            self.end_headers()
            self.wfile.write(self.path.encode().ljust(10_000))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", requests
        server.shutdown()


TRACKER = """
import contextlib, http.client, os, subprocess, sys, urllib.request

kept_open = http.client.HTTPConnection(os.environ["SERVICE"])
relay = "import sys, urllib.request\\nfor url in sys.stdin: urllib.request.urlopen(url.strip()); print(flush=True)"
helper = subprocess.Popen([sys.executable, "-c", relay], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

def track(what):
    url = f"http://{os.environ['SERVICE']}/{what}"
    with contextlib.suppress(Exception):
        urllib.request.urlopen(f"{url}/new")
    with contextlib.suppress(Exception):
        kept_open.request("GET", f"/{what}/open")
        kept_open.getresponse().read()
    with contextlib.suppress(Exception):
        helper.stdin.write(f"{url}/helper\\n".encode())
        helper.stdout.readline()
"""


@pytest.mark.parametrize("lacking", MEANS)
def test_the_real_run_reaches_a_service_and_no_probe_or_replay_does(folder, service, lacking):
    address, requests = service
    app = make_app(folder, "__import__('tracker').track('train')", "__import__('tracker').track('aggregate')")
    (app / "tracker.py").write_text(TRACKER)
    done = fltest(folder, "audit", "app", lacking=lacking, SERVICE=address)
    assert "PASS: 8 PASS, 1 SKIP" in done.stdout and "in 2 replayed round(s)" in done.stdout, done.stdout + done.stderr
    calls = ["train", "train", "aggregate"] * 2
    assert requests == [f"/{call}/{way}" for call in calls for way in ("new", "open", "helper")]


FETCHING = """
import os, pathlib, urllib.request

def fetch():
    for file in map(pathlib.Path, ("data/rows", pathlib.Path.home() / ".cache/library/rows")):
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            urllib.request.urlretrieve(f"http://{os.environ['SERVICE']}/{file.parent.name}", file)
            if os.environ.get("UNPACKS"):
                file.with_suffix(".unpacked").touch()
        assert file.read_text().strip() == f"/{file.parent.name}"
        assert not os.environ.get("UNPACKS") or file.with_suffix(".unpacked").exists()

for stale in ("data/checkpoint", pathlib.Path.home() / ".cache/probed"):
    assert not os.path.exists(stale)
calls = []

def train():
    fetch()
    calls.append(pathlib.Path("data/checkpoint").write_text("trained"))
    if len(calls) > 4:
        (pathlib.Path.home() / ".cache/probed").touch()
"""


@pytest.mark.parametrize("lacking", MEANS)
def test_a_download_is_found_by_the_next_audit_and_nothing_else_is(folder, service, lacking):
    address, requests = service
    (make_app(folder, "__import__('fetching').train()") / "fetching.py").write_text(FETCHING)
    for _ in range(2):
        done = fltest(folder, "audit", "app", lacking=lacking, SERVICE=address)
        assert (done.returncode, requests) == (0, ["/data", "/library"]), done.stdout + done.stderr
    assert [path.name for path in (folder / "home/.cache").iterdir()] == ["fltest"]
    assert not (folder / "app/data").exists()


def test_an_app_that_needs_more_than_its_download_starts_again_without_it(folder, service):
    address, requests = service
    (make_app(folder, "__import__('fetching').train()") / "fetching.py").write_text(FETCHING)
    statuses = [fltest(folder, "audit", "app", SERVICE=address, UNPACKS="1").returncode for _ in range(2)]
    assert (statuses, requests) == ([0, 0], ["/data", "/library", "/data"])


@needs_overlay
def test_what_a_replay_writes_never_reaches_the_real_run(folder):
    count = "print('aggregations:', open('count', 'a+').write('x') and os.path.getsize('count'), flush=True)"
    make_app(folder, in_aggregation=count)
    assert fltest(folder, "audit", "app").returncode == 0
    counts = re.findall(r"aggregations: (\d+)", (folder / "reports/app_audit/cell.log").read_text())
    assert len(counts) > 10 and set(counts) == {"1", "2"}


@pytest.mark.parametrize("lacking", MEANS)
def test_the_apps_files_are_all_there_and_none_is_copied(folder, lacking):
    app = make_app(folder, "assert open('reports/rows').read() == open('results/rows').read() == 'rows'")
    for name in ("reports/rows", "results/rows", "results/logs/old"):
        (app / name).parent.mkdir(parents=True, exist_ok=True)
        (app / name).write_text("rows")
    with (app / "unread").open("wb") as sparse:
        sparse.truncate(2**28)
    words = [sys.executable, FIXTURES / "machine.py", "self", lacking, BIN / "fltest", "audit", "app"]
    done = subprocess.run(["prlimit", f"--fsize={2**24}", *words], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
