"""Damaged traces and app folders give a verdict or a clear refusal, and never another exception."""

import json
import random
import shutil

import numpy as np
import pytest
from helpers import FLOWER_APP, specs_of

from fltest import FLTestError, Recorder
from fltest.frameworks.nvflare.job.configs import JobFolder
from fltest.judging.recorded import audit_trace
from fltest.strategies import STRATEGIES
from fltest.trace.stored import open_trace

SIZES = [150, pytest.param(5_000, marks=pytest.mark.slow)]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    10**30,
    1e308,
    float("nan"),
    "",
    "../..",
    "\0",
    "é" * 300,
    [],
    [[]],
    [1],
    {},
    {"a": {}},
]
ODD_TOML = ["[]", "{}", "[{}]", "true", "0", "-3", "nan", "1979-05-27", "''", "'a:b'", "'\\0'", "[[1]]", "{a = [1]}"]


def with_odd_value(data, draw):
    if not isinstance(data, dict | list) or not data or draw.random() < 0.2:
        return draw.choice(ODD_VALUES)
    key = draw.choice(list(data) if isinstance(data, dict) else range(len(data)))
    if draw.random() < 0.2:
        del data[key]
    else:
        data[key] = with_odd_value(data[key], draw)
    return data


def damage(folder, draw):
    path = draw.choice(sorted(folder.rglob("*")))
    if path.is_dir():
        return shutil.rmtree(path) if draw.random() < 0.5 else path.rename(f"{path}{draw.choice('0x9')}")
    content, way = path.read_bytes(), draw.randrange(8)
    place = draw.randrange(min(len(content), draw.choice([200, 10**6])) + 1)
    path.unlink()
    if way == 1:
        path.mkdir()
    elif way == 2:
        path.write_bytes(content[:place])
    elif way > 4 and path.suffix == ".json":
        path.write_text(json.dumps(with_odd_value(json.loads(content), draw)))
    elif way > 4 and path.suffix == ".toml":
        lines = content.decode().splitlines()
        line = draw.randrange(len(lines))
        key = lines[line].partition("=")[0].strip("[] ") or draw.choice(["tool", "federations.default"])
        lines[line] = f"{key} = {draw.choice(ODD_TOML)}"
        path.write_text("\n".join(lines))
    elif way:
        path.write_bytes(content[:place] + draw.randbytes(draw.choice([1, 4])) + content[place + 1 :])


def refusals(source, tmp_path, count, read):
    refused = 0
    for seed in range(count):
        copy = shutil.copytree(source, tmp_path / "copy")
        damage(copy, random.Random(seed))
        try:
            read(copy, seed)
        except FLTestError as error:
            refused += 1
            assert "Traceback" not in str(error) and str(error).strip()
        shutil.rmtree(copy)
    return refused


@pytest.mark.parametrize("count", SIZES)
def test_a_damaged_trace(tmp_path, count):
    recorder, rng = Recorder(tmp_path / "trace"), np.random.default_rng(0)
    model = {"w": rng.normal(size=(2, 3)).astype(np.float32), "n": np.array(1)}
    recorder.initial(model, trainable=["w"])
    for round in (1, 2):
        for client in range(3):
            recorder.reply(round, client, model, model | {"w": model["w"] + client}, 1)
        recorder.aggregate(round, model := model | {"w": model["w"] + 1})

    def read(folder, seed):
        audit_trace(open_trace(folder), list(STRATEGIES.values())[seed % len(STRATEGIES)](), "trace", {})

    assert count / 2 < refusals(tmp_path / "trace", tmp_path, count, read) < count


@pytest.mark.parametrize("count", SIZES)
def test_a_damaged_flower_app(tmp_path, count):
    (tmp_path / "app").mkdir()
    federation = "[tool.flwr.federations]\ndefault = 'a'\n\n[tool.flwr.federations.a]\noptions.num-supernodes = 3\n"
    (tmp_path / "app" / "pyproject.toml").write_text((FLOWER_APP / "pyproject.toml").read_text() + federation)

    def read(folder, seed):
        specs_of(runs=[{"app": str(folder), "run_config": {"lr": "0.1"}}])

    assert count / 2 < refusals(tmp_path / "app", tmp_path, count, read) < count


@pytest.mark.parametrize("count", SIZES)
def test_a_damaged_exported_job(tmp_path, count):
    executor = {"path": "a.B", "args": {"task_script_path": "a.py", "task_script_args": "--lr 1"}}
    files = {
        "meta.json": {"name": "a", "min_clients": 2, "deploy_map": {"app": ["@ALL"]}},
        "app/config/config_fed_server.json": {
            "workflows": [{"args": {"num_clients": 2}}],
            "components": [{}],
            "server": {},
        },
        "app/config/config_fed_client.json": {"executors": [{"executor": executor}], "task_data_filters": []},
    }
    (tmp_path / "job" / "app" / "config").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "job" / name).write_text(json.dumps(content))

    def read(folder, seed):
        (spec,) = specs_of(runs=[{"app": str(folder), "num_clients": 3}])
        job = JobFolder(folder)
        job.choose_sites(spec, None)
        job.set_rounds(2)
        job.set_script_arguments({"lr": 0.1})
        job.save_with_recorders(tmp_path, uses_torch=False)

    assert count / 2 < refusals(tmp_path / "job", tmp_path, count, read) < count
