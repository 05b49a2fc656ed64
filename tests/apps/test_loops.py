"""A plain PyTorch script is understood, each of its bugs is named, and no design is taken for one."""

import json
import sys

import pytest
from helpers import FIXTURES, command, failures, remarks, specs_of

SOURCE = (FIXTURES / "apps" / "loop.py").read_text()
COPY, REPLY = "    model = copy.deepcopy(server)\n", "    return copy.deepcopy(model.state_dict())\n"
BATCHES = "for rows, labels in DataLoader(shards[client], batch_size=16, shuffle=True):"
OPTIMIZER = "    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)\n"
STEP, LOAD, SCORE = "            optimizer.step()\n", "    server.load_state_dict(mean)\n", "score(server, held_out)"
DRAW, COUNTS = "random.sample(range(len(shards)), 3)", "[SIZES[client] for client in chosen]"
ONE_MODULE = {COPY: "    model = worker\n    model.load_state_dict(server.state_dict())\n"}
LIVE = {REPLY: "    return model.state_dict()\n"}
THROUGH_DATA = {
    COPY: "    model = worker\n"
    "    for w, new in zip(model.state_dict(keep_vars=True).values(), server.state_dict().values()):\n"
    "        w.data = new.clone()\n"
}
STREAMS = {
    BATCHES: "for rows, labels in (next(streams[client]) for _ in range(2)):",
    "worker, memory": "streams = [(b for each in [DataLoader(one, 16, True)] * 99 for b in each) for one in shards]\n"
    "worker, memory",
}
NO_LOADER = {BATCHES: "for rows, labels in zip(*(one.split(16) for one in shards[client].tensors)):"}
BY_HAND = {
    "optimizer.zero_grad()": "model.zero_grad()",
    STEP: "            for w in model.parameters(): w.data -= 0.05 * w.grad\n",
}
ALL, LONG = {DRAW: "range(4)"}, {"ROUNDS, SIZES = 3": "ROUNDS, SIZES = 18", "range(2)": "range(1)"}
TESTS = {
    "worker, memory": "tests = [TensorDataset(*held_out[16 * one : 16 * one + 16]) for one in range(4)]\nworker, memory"
}
NOISY = """class Noisy(torch.utils.data.Dataset):
    draws = torch.Generator()
    def __init__(self, rows, indices): self.rows, self.indices = rows, indices
    def __len__(self): return len(self.indices)
    def __getitem__(self, index):
        row, label = self.rows[index]
        return row + torch.randn(row.shape, generator=self.draws) / 99, label
"""
FEDAVG = "3 rounds; 3 of 4 clients in each, with 48 to 128 examples; the server's step equals fedavg"


def proximal(term):
    pairs = "zip(model.parameters(), server.parameters())"
    return {
        COPY: f"{COPY}    mu = 0.2\n",
        "loss.backward": f"(loss + mu / 2 * sum((w - anchor.detach()).{term} for w, anchor in {pairs})).backward",
    }


@pytest.fixture
def loop(cell, tmp_path):
    def run(edits, **keys):
        source = SOURCE
        for old, new in edits.items():
            assert old in source, old
            source = source.replace(old, new)
        (tmp_path / "main.py").write_text(source)
        (spec,) = specs_of(tmp_path, runs=[{"app": ".", "command": "python main.py", "timeout": 300, **keys}])
        return cell.of_spec(spec)

    return run


DESIGNS = {
    "a copy for each client": {},
    "one module for all": ONE_MODULE,
    "weights through .data": THROUGH_DATA,
    "a loader that lives on": THROUGH_DATA | STREAMS,
    "steps by hand": BY_HAND,
    "a few steps, and a break": {STEP: f"{STEP}            if random.random() < 0.4: break\n"},
    "a batch at a time": ONE_MODULE
    | {BATCHES: "for rows, labels in [next(iter(DataLoader(shards[client], 16, True)))]:"},
    "validation in each epoch": {STEP: f"{STEP}        score(model, held_out)\n        model.train()\n"},
    "augmentation from a generator of its own": {
        "DataLoader(shards[client],": "DataLoader(Noisy(shards[client], parts[client]),",
        "worker, memory": NOISY + "parts = [range(size) for size in SIZES]\nworker, memory",
    },
    "workers": {"shuffle=True": "shuffle=True, num_workers=1"},
    "a compiled model": {"(model(rows), labels)": "(torch.compile(model, backend='eager')(rows), labels)"},
    "a teacher": {"loss.backward": "(loss + (model(rows) - server.eval()(rows).detach()).square().mean()).backward"},
    "fine-tuning to evaluate": {SCORE: f"[train(client) and 0 for client in range(4)], {SCORE}"},
    "one test set for each client": {SCORE: f"[{SCORE} for client in shards]"},
    "only in its variables": {f"    print(number, {SCORE})\n": ""},
}


@pytest.mark.parametrize("design", DESIGNS)
def test_a_loop_is_understood(loop, design):
    record = loop(DESIGNS[design], strategy="fedavg", **{"num_rounds": 3} if "fine" in design else {})
    assert (failures(record), record.audit.understood, record.audit.inconclusive) == ([], FEDAVG, {})


BATCH_LISTS = {
    BATCHES: "batches = list(zip(*(one.clone().split(15) for one in copies[f'site {client}'][0].tensors)))\n"
    "        for rows, labels in random.sample(batches, len(batches)):",
    "worker, memory": "copies = {f'site {one}': [shard, [0] * 9] for one, shard in enumerate(shards)}\nworker, memory",
}


@pytest.mark.parametrize(
    "edits",
    [NO_LOADER, NO_LOADER | THROUGH_DATA | BY_HAND, BATCH_LISTS],
    ids=["slices", "by hand, through .data", "lists of batches"],
)
def test_a_loop_without_loaders_is_understood(loop, edits):
    record = loop(edits | ALL, strategy="fedavg")
    assert (failures(record), record.audit.understood) == ([], FEDAVG.replace("3 of 4", "4"))
    assert record.audit.inconclusive == {}


OTHERS = {
    "equals an unweighted mean": ({COUNTS: "[1] * 3"}, "differ 2.7-fold"),
    "2 tensors stay with the clients, such as 3.weight; the server's step equals fedavg": (
        {COPY: f"{COPY}    model[3] = memory.setdefault(client, nn.Linear(12, 3))\n", **ALL},
        "",
    ),
    "none that FLTest knows": (
        {LOAD: f"    mean = {{name: one + torch.randn(one.shape).abs() / 99 for name, one in mean.items()}}\n{LOAD}"},
        "no definition",
    ),
    "4 clients in each": (
        ALL
        | {
            "copy.deepcopy(server)\n    opt": "copy.deepcopy(server if client else worker)\n    opt",
            LOAD: f"{LOAD}    worker.load_state_dict(replies[0])\n",
            COUNTS: "(0, *SIZES[1:])",
        },
        "only by design",
    ),
    "48 examples; the server's step equals fedavg": ({"48, 80, 128, 96": "48, 48, 48, 48"}, "have one size"),
    "4 clients in each, with 48 to 128 examples; the server's step equals fedavg": ({DRAW: "[0, 1, 1, 2]"}, ""),
}


@pytest.mark.parametrize("understood", OTHERS)
def test_another_server_is_described_and_is_no_failure(loop, understood):
    record = loop(OTHERS[understood][0])
    assert failures(record) == []
    assert understood in record.audit.understood
    assert OTHERS[understood][1] in remarks(record)


BUGS = {
    "sizes by position": ("counts_mispaired", {COUNTS: "SIZES[:3]"}),
    "live state_dicts": ("replies_aliased", ONE_MODULE | LIVE),
    "the server's own model is trained": ("model_of_other_client", {COPY: "    model = server\n"}),
    "no reset": ("model_of_other_client", {COPY: "    model = worker\n"}),
    "the same without loaders": ("model_of_other_client", {COPY: "    model = worker\n"} | NO_LOADER),
    "a proximal term without a gradient": (
        "wrong_local_step",
        {
            COPY: f"{COPY}    mu = 0.2\n",
            "loss.backward": "prox = loss.detach()\n            (loss + mu * prox).backward",
        },
    ),
    "the aggregate is never sent": ("stale_model", {COPY: "    model = copy.deepcopy(worker)\n"}),
    "parameters only": (
        "state_not_sent",
        {"in replies[0]": "in dict(server.named_parameters())", "(mean)": "(mean, strict=False)"},
    ),
    "one optimizer": (
        "state_shared",
        ONE_MODULE | {OPTIMIZER: "", "def train(": f"{OPTIMIZER.strip().replace('model', 'worker')}\ndef train("},
    ),
    "a sampler seeded in each round": ("client_starved", LONG | {DRAW: "random.Random(1).sample(range(4), 2)"}),
    "the last client's model is evaluated": ("wrong_model_evaluated", ONE_MODULE | {"score(server": "score(worker"}),
    "one client's rows are evaluated": (
        "wrong_evaluators",
        TESTS | {SCORE: "[score(server, tests[0]) for one in tests]"},
    ),
    "the last client's rows, for each client": (
        "wrong_evaluators",
        {SCORE: "[score(server, TensorDataset(*held_out[number : number + 32])) for client in shards]"},
    ),
    "one shard for all": ("same_data", {"shards[client]": "shards[1]", COUNTS: "[1] * 3"}),
    "test rows in a shard": ("test_rows_trained", {SCORE: "score(server, TensorDataset(x[-100:], y[-100:]))"} | ALL),
    "no train() after the first evaluation": ("training_in_eval_mode", {"    model.train()\n": ""}),
    "no eval()": (
        "evaluation_in_train_mode",
        {"    model.eval()\n": "", "score(server": "score(copy.deepcopy(server)"},
    ),
    "no zero_grad()": ("gradients_accumulate", {"optimizer.zero_grad()": "pass"}),
    "a norm that is not squared": ("wrong_local_step", proximal("norm()")),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_named_alone_under_any_algorithm(loop, bug):
    assert failures(loop(BUGS[bug][1])) == [BUGS[bug][0]]


@pytest.mark.parametrize(
    ("strategy", "edits", "causes"),
    [
        ("fedavg", {COUNTS: "[1] * 3"}, ["unweighted"]),
        ("fedprox", {}, ["wrong_local_step"]),
        ("fedprox", proximal("square().sum()"), []),
    ],
)
def test_a_claim_is_held_to_its_definition(loop, strategy, edits, causes):
    assert failures(loop(edits, strategy=strategy)) == causes


def test_a_long_run_is_stopped_after_the_rounds_that_are_asked_for(loop):
    record = loop({"ROUNDS, SIZES = 3": "ROUNDS, SIZES = 10**9"}, num_rounds=2)
    assert (failures(record), list(record.audit.error_over_bound)) == ([], [1, 2])


def test_a_last_aggregate_that_is_never_used_is_not_passed(loop):
    record = loop({LOAD: f"    number < 2 and {LOAD.strip()}\n", SCORE: "(mean := 0)"})
    assert (failures(record), list(record.audit.inconclusive)) == ([], [3])


@pytest.mark.parametrize(
    ("edits", "why"),
    [
        ({DRAW: "[0]"}, "no round in which several clients train"),
        (
            {COPY: "    model = server\n", LOAD: "", "    mean = {": "    0 and {"},
            "each client goes on from the one before it",
        ),
        ({SOURCE: "print('no torch')"}, "no torch model was trained"),
        (
            {"[train(client) for client in chosen]": "__import__('multiprocessing').Pool(1).map(train, chosen)"},
            "other processes",
        ),
    ],
    ids=["one client", "a ring", "no torch", "processes"],
)
def test_what_cannot_be_followed_is_neither_a_failure_nor_a_pass(loop, edits, why):
    record = loop(edits)
    assert (failures(record), record.history, record.audit.checks) == ([], {}, [])
    assert why in record.audit.understood
    assert "Recorder" in record.audit.unchecked[0].how


def test_a_crash_has_the_scripts_own_line(loop):
    assert "main.py, line 26, in train: ZeroDivisionError" in loop({"loss.backward()": "1 / 0"}).error


def test_the_command_begins_with_what_it_understood_and_its_trace_gives_the_same(tmp_path):
    (tmp_path / "main.py").write_text(SOURCE.replace(COUNTS, "SIZES[:3]") + "open('result.txt', 'w')\n")
    done = command(tmp_path, "audit", "--keep-trace", "--", sys.executable, "main.py")
    assert (done.returncode, (tmp_path / "result.txt").exists()) == (1, False), done.stderr
    assert "3 rounds; 3 of 4 clients in each" in done.stdout.splitlines()[0]
    (trace,) = tmp_path.glob("reports/*_audit/trace")
    assert command(tmp_path, "audit", trace, "-o", "again").returncode == 1
    (report,) = tmp_path.glob("again/*_audit.json")
    assert json.loads(report.read_text())["outcomes"][0]["evidence"]["cause"] == "counts_mispaired"


@pytest.mark.parametrize("path", [".", "train.py"])
def test_a_script_that_is_given_as_an_app_gets_its_command(tmp_path, path):
    (tmp_path / "train.py").write_text(SOURCE)
    done = command(tmp_path, "audit", path)
    assert (done.returncode, "fltest audit -- python train.py" in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("edits", "is_ours"),
    [
        ({COPY: f"    __import__('sys').modules['fltest.apps.loops.hooks'].Track = None\n{COPY}"}, True),
        ({LOAD: "    server.load_state_dict({})\n"}, False),
        ({"model(rows), labels": "model(rows[:, :3]), labels"}, False),
    ],
    ids=["in a hook", "in loading", "in a forward pass"],
)
def test_an_error_is_the_scripts_only_if_a_hook_has_just_passed_its_call_on(loop, edits, is_ours):
    record = loop(edits)
    assert (record.error.startswith("FLTest itself failed"), record.cannot_run) == (is_ours, is_ours)
