"""Kills, a second invocation, disks, terminals and odd names."""

import os
import pty
import re
import signal
import subprocess

import pytest
from helpers import BIN, FIXTURES, ROOT, command, processes_under, snakemake, wait_until, write_config

from fltest import read_report

FLTEST = [BIN / "fltest", "run", "test.yaml"]
SNAKEMAKE = [BIN / "snakemake", "--snakefile", ROOT / "Snakefile", "--cores", "2", "--configfile", "test.yaml"]


def test_a_killed_run_keeps_its_finished_cells_leaves_nothing_running_and_resumes(tmp_path):
    note, released = tmp_path / "note", tmp_path / "released"
    params = {"how": "hangs", "note": str(note), "unless": str(released)}
    write_config(
        tmp_path, runs=["reference", {"attacks": [{"name": f"{FIXTURES}/misbehave.py:Client", "params": params}]}]
    )
    ways = [
        (FLTEST, os.killpg, signal.SIGINT),
        (FLTEST, os.kill, signal.SIGKILL),
        (SNAKEMAKE, os.kill, signal.SIGTERM),
        (SNAKEMAKE, os.killpg, signal.SIGKILL),
    ]
    finished = {}
    for words, send, number in ways:
        process = subprocess.Popen(words, cwd=tmp_path, start_new_session=True, stderr=subprocess.PIPE, text=True)
        scratch = wait_until(lambda: note.exists() and note.read_text())
        file = wait_until(lambda: list(tmp_path.glob("results/cells/*/metrics.json")))[0]
        assert finished.setdefault(file, file.read_bytes()) == file.read_bytes()
        if number == signal.SIGINT:
            second = command(tmp_path, "run", "test.yaml")
            assert second.returncode == 2
            assert second.stderr.startswith("another FLTest run is running")
        send(process.pid, number)
        assert "Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode != 0
        wait_until(lambda scratch=scratch: not processes_under(scratch, tmp_path), seconds=30)
        assert not list(tmp_path.glob("reports/*"))
        note.unlink()
    released.touch()
    done = command(tmp_path, "run", "test.yaml")
    assert done.returncode == 0
    assert "1/1 done, 1 cached, 0 failed" in done.stdout


def test_users_text_stays_text_in_paths_and_a_terminal_gets_a_bar(tmp_path):
    name = "é {a} 'b' \"c\" $(touch hacked) [red]"
    folder = tmp_path / name
    folder.mkdir()
    config = write_config(folder, f"{name}.yaml", name=name, runs=[{"framework": "reference", "name": name}])
    (folder / "env").symlink_to(BIN.parent)
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [folder / "env" / "bin" / "python", "-m", "fltest", "run", config, "-o", f"out {name}"],
        cwd=folder,
        stdout=theirs,
        env={**os.environ, "TERM": "xterm"},
    )
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError, match="Input/output"):  # how a terminal says that its program has ended
        while True:
            screen += os.read(ours, 4096)
    assert process.wait() == 0
    assert "━".encode() in screen
    assert read_report(folder / f"out {name}" / f"{name}_run.json").runs[0].run_name == name
    assert snakemake(folder, "--cores", 1, "--configfile", config).returncode == 0
    assert (folder / "reports" / f"{name}.html").exists()
    assert not list(tmp_path.rglob("hacked"))


@pytest.mark.parametrize("blocked", ["results", "reports"])
def test_a_folder_that_cannot_be_written_is_named_before_training(tmp_path, blocked):
    (tmp_path / blocked).touch()
    done = command(tmp_path, "run", write_config(tmp_path))
    assert done.returncode == 2
    assert done.stderr.startswith(f"cannot use {blocked}")
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize(("full", "size"), [("results", "64k"), ("scratch", "256k")])
def test_a_full_disk_is_a_plain_message(tmp_path, full, size):
    if subprocess.run(["unshare", "--mount", "--map-root-user", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    scratch = f"/tmp/full{os.getpid()}"  # short, or FLTest would not use it
    small = scratch if full == "scratch" else tmp_path / full
    script = 'mkdir "$1" && mount -t tmpfs -o size="$2" none "$1" && shift 2 && "$@"'
    write_config(tmp_path)
    done = subprocess.run(
        ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh", small, size, *FLTEST],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": scratch},
        capture_output=True,
        text=True,
    )
    os.rmdir(small)  # noqa: PTH106
    assert done.returncode in (1, 2)
    assert "No space left on device" in done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr


def test_a_cell_that_asks_for_more_than_the_machine_has_still_runs(tmp_path):
    huge = {"framework": "nvflare", "engine": "simulator", "num_clients": 7000, "dataset_partitions": 7000}
    done = command(tmp_path, "run", write_config(tmp_path, runs=[huge]))
    assert done.returncode == 1
    assert "leaves clients empty" in done.stdout


def test_a_snakemake_that_cannot_start_is_no_verdict(tmp_path):
    done = command(tmp_path, "run", write_config(tmp_path), "--profile", "absent")
    assert done.returncode == 2
    assert "Snakemake stopped before it could report" in done.stderr
    assert "absent" in done.stderr


def test_missing_data_fails_its_cells_with_the_fix_and_no_other(tmp_path):
    (tmp_path / "root").touch()  # a file, so that nothing is downloaded
    config = write_config(tmp_path, dataset=["mnist", "fashion_mnist_mini"], dataset_cache_path="root")
    assert command(tmp_path, "run", config).returncode == 1
    missing, bundled = read_report(tmp_path / "reports" / "test_run.json").runs
    assert "Put train-images-idx3-ubyte" in missing.error
    assert "root/MNIST/raw, or point `dataset_cache_path`" in missing.error
    assert bundled.status == "success"


@pytest.mark.slow
def test_a_long_cell_shows_its_progress_and_goes_on_after_a_kill(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import time\n"
        "class Slow:\n"
        "    def update(self, trained, received, turn):\n"
        "        time.sleep(turn.round <= 15)\n"
        "        return trained\n"
    )
    write_config(tmp_path, num_clients=1, num_rounds=100, defenses=["slow.py:Slow"])
    options = {"cwd": tmp_path, "start_new_session": True, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(FLTEST, **options) as process:
        line = next(line for line in process.stdout if "a round" in line)
        wait_until(lambda: list(tmp_path.glob("results/cells/*/checkpoint.zip")))
        os.killpg(process.pid, signal.SIGINT)
    assert re.fullmatch(r"  reference, .* 1 client, 100 rounds: round \d+/100, [\d.]+ s a round, \d+:\d\d left\n", line)
    (folder,) = tmp_path.glob("results/cells/*")
    checkpoint = (folder / "checkpoint.zip").read_bytes()
    histories = []
    for flags in ([], ["--fresh"]):
        (folder / "checkpoint.zip").write_bytes(checkpoint)
        assert command(tmp_path, "run", "test.yaml", *flags).returncode == 0
        assert ("going on after round" in (folder / "cell.log").read_text()) == (not flags)
        histories.append(read_report(tmp_path / "reports" / "test_run.json").runs[0].history)
    assert histories[0] == histories[1]
