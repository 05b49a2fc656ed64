"""The checks that look inside a torch client: each bug is named alone, and no design is taken for one."""

import re
from collections import Counter

import numpy as np
import pytest
from in_process import Wards

from fltest.apps import errors
from fltest.checks._observation import Rows
from fltest.checks._survey import overlap

LOAD, OUT, HEAD = "    model.load_state_dict(got)\n", "    out = model.state_dict()\n", "class Net("
ZERO, BACK, STEP = (
    f"            {line}\n" for line in ("optimizer.zero_grad()", "loss.backward()", "optimizer.step()")
)
LOSS = "            loss = cross_entropy(model(x), y)\n"
OPTIMIZER = '    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])\n'
LOOP = f"        for x, y in loader:\n{ZERO}{LOSS}{BACK}{STEP}"
PLAIN = {"nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.1)": "nn.ReLU()"}
JITTER = {"= TensorDataset(x[own]": "= Jittered(x[own]"}
DUPLICATES = {"    rows = site": "    x[::9], y[::9] = x[1::9], y[1::9]\n    rows = site"}
LEAK, OVERLAP = {"rows[TRAINING:]": "rows[TRAINING - 32 :]"}, {"site * SHARD": "site * SHARD // 3"}
NO_ZERO, NO_EVAL = {ZERO: ""}, {"    model.eval()\n": ""}
MOMENTUM = {'lr=config["lr"])': 'lr=config["lr"], momentum=0.9)'}
FORWARD = {"(model(x), y)": "(model.forward(x), y)", "= model(x)": "= model.forward(x)"}
NEW_HEAD = {OPTIMIZER: f"{OPTIMIZER}    model.head = nn.Linear(WIDTH, 3)\n"}


def loading(line):
    return {LOAD: f"    {line}\n    model.load_state_dict(got, strict=False)\n"}


def sending(line):
    return {OUT: f"{OUT}    {line}\n"}


def looping(*lines):
    return {LOOP: "        for x, y in loader:\n" + "".join(f"            {line}\n" for line in lines)}


def proximal(term="(w - got[name]).square().sum() / 2"):
    return {
        LOSS: f"{LOSS}            loss = loss + config['mu'] * sum({term} for name, w in model.named_parameters())\n"
    }


def own_optimizer(factor):
    return {
        HEAD: f"""class Own(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for w in group["params"]:
                start, speed = self.state[w].setdefault("both", (w.clone(), 0 * w))
                w -= group["lr"] * speed.mul_(0.5).add_(w.grad + {factor} * group["mu"] * (w - start))


{HEAD}""",
        OPTIMIZER: "    optimizer = Own(model.parameters(), dict(config))\n",
    }


def scaffold(correction="server[name] - own[name]", steps='config["epochs"] * len(loader)', after_step=False):
    apply = "w.data -= config['lr'] * ({})" if after_step else "w.grad += {}"
    line = f"            for name, w in model.named_parameters():\n                {apply.format(correction)}\n"
    return {
        LOAD: f"{LOAD}    server = tensors(records['control'])\n"
        "    own = tensors(state['control']) if state else {name: 0 * one for name, one in server.items()}\n",
        STEP: STEP + line if after_step else line + STEP,
        OUT: f"{OUT}    state['control'] = arrays_of({{name: own[name] - server[name] + "
        f"(got[name] - out[name]) / ({steps} * config['lr']) for name in out}})\n",
    }


BY_HAND = ("cross_entropy(model(x), y).backward()", "for w in model.parameters(): w.data -= config['lr'] * w.grad")
FUNCTIONAL = PLAIN | looping(
    "def one(weights, x, y): return cross_entropy(torch.func.functional_call(model, weights, x[None]), y[None])",
    "weights = {name: w.detach() for name, w in model.named_parameters()}",
    "each = torch.func.vmap(torch.func.grad(one), in_dims=(None, 0, 0))(weights, x, y)",
    "for name, w in model.named_parameters(): w.grad = each[name].mean(0)",
    "optimizer.step()",
)
CLOSURE = (
    "def closure(): optimizer.zero_grad(); (loss := cross_entropy(model(x), y)).backward(); return loss",
    "optimizer.step(closure)",
)
TRAINER = PLAIN | {
    HEAD: f"""import peft, transformers


class Fitting(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return cross_entropy(model(inputs["x"]), inputs["y"])


{HEAD}""",
    "nn.Linear(WIDTH, 3)": "nn.Linear(WIDTH, 3)\n"
    "        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=['body.0', 'head']), self)",
    f'for _ in range(config["epochs"]):\n{LOOP}': """options = transformers.TrainingArguments(
        train.__code__.co_filename + ".out", per_device_train_batch_size=16, num_train_epochs=config["epochs"],
        save_strategy="no", remove_unused_columns=False, use_cpu=True
    )
    batch = lambda rows: dict(zip("xy", torch.utils.data.default_collate(rows)))
    Fitting(model, options, batch, loader.dataset, optimizers=(optimizer, None)).train()
""",
}
FEDPROX, SCAFFOLD = {"server": "FedProx", "mu": 0.5}, {"server": "Scaffold"}
ONE_MODEL = {"def train(": "model = Net()\n\n\ndef train(", "model, got = Net(), ": "got = "}

# Each bug has its cause, a part of the message, its edits, and the server if that is not FedAvg.
BUGS = {
    "a slice that reaches into training": ("test_rows_trained", "32 of the 80 rows", LEAK),
    "the same under augmentation": ("test_rows_trained", "32 of the 80 rows", LEAK | JITTER),
    "the same among duplicates": ("test_rows_trained", "it trains on", LEAK | DUPLICATES),
    "the same under torch.func": ("test_rows_trained", "32 of the 80 rows", LEAK | FUNCTIONAL),
    "the same under Trainer and PEFT": ("test_rows_trained", "32 of the 80 rows", LEAK | TRAINER),
    "the training loader": ("test_rows_trained", "80 of the 80", {"_, loader = loaders": "loader, _ = loaders"}),
    "the next client's rows": ("test_rows_trained", "client 2 trains", {"rows[TRAINING:]": "rows[:48] + SHARD"}),
    "an unseeded split": ("split_changes", "other rows", {"SHARD, generator=generator)": "SHARD)"}),
    "a split by the round": (
        "split_changes",
        "other rows",
        {"(SHARD, generator=generator": "(SHARD, generator=generator.manual_seed(round)"},
    ),
    "one index too many": (
        "shards_overlap",
        "share 1 of",
        {
            "= TensorDataset(x[own], y[own])": "= torch.utils.data.Subset(TensorDataset(x, y), "
            "range(site * 40, site * 40 + 41))",
            "rows[TRAINING:]": "range(400, 448)",
        },
    ),
    "shards too close": ("shards_overlap", "training rows", OVERLAP | JITTER),
    "a break": (
        "rows_never_trained",
        "16 of its loader's 80",
        {STEP: f"{STEP}            break\n", ", shuffle=True": ""},
    ),
    "bytes for evaluation": ("preprocessing_differs", "in evaluation", {"(x[rest]": "(255 * x[rest]"}),
    "no eval()": ("evaluation_in_train_mode", "dropout and BatchNorm", NO_EVAL),
    "the same through forward()": ("evaluation_in_train_mode", "all 48 rows", NO_EVAL | FORWARD),
    "functional dropout": (
        "evaluation_in_train_mode",
        "dropout ran",
        {"(self.body(x))": "(nn.functional.dropout(self.body(x)))"},
    ),
    "no train() after an epoch's score": (
        "training_in_eval_mode",
        "off",
        {STEP: f"{STEP}        score(model, loader)\n"},
    ),
    "softmax twice": ("wrong_loss", "second softmax", {"(model(x), y)": "(model(x).softmax(1), y)"}),
    "logits for nll_loss": (
        "wrong_loss",
        "no logarithms",
        {"cross_entropy(model(x)": "nn.functional.nll_loss(model(x)"},
    ),
    "a softmax over rows": ("wrong_loss", "over the rows", {"(model(x), y)": "(model(x).log_softmax(0), y)"}),
    "the last batch's accuracy": ("wrong_metric", "last batch", {"right += ": "right = "}),
    "a column against a row": ("wrong_metric", "every label", {"argmax(1) == y": "argmax(1, keepdim=True) == y"}),
    "the loss for the accuracy": ("wrong_metric", "is the loss", {'"accuracy": right /': '"accuracy": loss /'}),
    "a loss divided twice": ("wrong_metric", "divided by the rows", {', reduction="sum"': ""}),
    "a global optimizer": (
        "state_shared",
        "momentum",
        ONE_MODEL
        | {
            "def evaluate(": "optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)\n\n\ndef evaluate(",
            OPTIMIZER: "    optimizer.param_groups[0]['lr'] = config['lr']\n",
        },
    ),
    "a global personal head": (
        "state_shared",
        "that client's head.weight",
        ONE_MODEL | loading("del got['head.weight']"),
    ),
    "one cache for all": (
        "state_shared",
        "that client's rows",
        {
            '    loader, _ = loaders(site, config["round"])': "    loader = CACHE.setdefault(0, loaders(site, 0)[0])",
            HEAD: f"CACHE = {{}}\n\n\n{HEAD}",
        },
    ),
    "a head after the optimizer": ("parameter_not_optimised", "built too early", NEW_HEAD),
    "an optimizer on the head": ("parameter_not_optimised", "body.0.weight", {"SGD(model.": "SGD(model.head."}),
    "layers in a list": (
        "parameter_not_optimised",
        "plain list",
        {
            "self.head =": "self.more = [nn.Linear(3, 3)]\n        self.head =",
            "self.head(self.body(x))": "self.more[0](self.head(self.body(x)))",
        },
    ),
    "no zero_grad": ("gradients_accumulate", "again", NO_ZERO),
    "the same with clipping": (
        "gradients_accumulate",
        "again",
        NO_ZERO | {STEP: f"            nn.utils.clip_grad_norm_(model.parameters(), 0.5)\n{STEP}"},
    ),
    "the same in a closure": (
        "gradients_accumulate",
        "again",
        looping(*(one.replace("optimizer.zero_grad(); ", "") for one in CLOSURE)),
    ),
    "the same by hand": ("gradients_accumulate", "again", looping(*BY_HAND)),
    "a step outside the loop": ("gradients_discarded", "follows 5 batches", {STEP: STEP[4:]}),
    "a load that transposes": (
        "wrong_tensor_loaded",
        "body.0.weight transposed",
        loading("got['body.0.weight'] = got['body.0.weight'].T"),
    ),
    "a load that swaps": (
        "wrong_tensor_loaded",
        "values of body.1.bias",
        loading("got['body.0.bias'] = got['body.1.bias']"),
    ),
    "a load that rounds": (
        "wrong_tensor_loaded",
        "rounded to float16",
        loading("got['head.weight'] = got['head.weight'].half()"),
    ),
    "a load that skips": ("wrong_tensor_loaded", "receives head.bias", loading("del got['head.bias']")),
    "the same in evaluation": (
        "wrong_tensor_loaded",
        "in evaluate: it receives head.bias",
        {'(tensors(records["model"]))': '(tensors(records["model"]) | {"head.bias": candidate.head.bias})'},
    ),
    "a reply that transposes": (
        "wrong_tensor_sent",
        "body.0.weight transposed",
        sending("out['body.0.weight'] = out['body.0.weight'].T"),
    ),
    "a reply that rounds": (
        "wrong_tensor_sent",
        "rounded to bfloat16",
        sending("out['head.bias'] = out['head.bias'].bfloat16().float()"),
    ),
    "a reply with an old tensor": (
        "wrong_tensor_sent",
        "head.weight as it was received",
        sending("out['head.weight'] = got['head.weight']"),
    ),
    "a reply reversed": (
        "wrong_tensor_sent",
        "wrong sign",
        PLAIN | sending("out = {name: 2 * got[name] - one for name, one in out.items()}"),
    ),
    "a warm-up that never steps": (
        "not_learning",
        "never brings it to 0.1",
        PLAIN | {LOAD: f"{LOAD}    torch.optim.lr_scheduler.LinearLR(optimizer, 1e-4)\n"},
    ),
    "labels apart": ("not_learning", "by heart", {"    rows = site": "    y = y.flip(0)\n    rows = site"}),
    "training labels apart": ("not_learning", "unlike those of evaluation", {"y[own]": "y[own].flip(0)"}),
    "evaluation labels apart": ("not_learning", "unlike those of training", {"y[rest]": "y[rest].flip(0)"}),
    "ascent": ("not_learning", "uphill", {"loss.backward": "(-loss / 10).backward"}),
    "a start at zero": (
        "not_learning",
        "same output",
        PLAIN | {"Net().state_dict())": "{name: 0 * one for name, one in Net().state_dict().items()})"},
    ),
    "Flower's docstring": (
        "wrong_local_step",
        "docstring of Flower's own FedProx",
        proximal("(w - got[name]).norm() / 2"),
        FEDPROX,
    ),
    "no half": (
        "wrong_local_step",
        "2 times what μ = 0.5",
        proximal("(w - got[name]).square().sum()") | {"optim.SGD": "optim.Adam"},
        FEDPROX,
    ),
    "the same in an optimizer": ("wrong_local_step", "2 times what μ = 0.5", own_optimizer(2), FEDPROX),
    "a mean of squares": (
        "wrong_local_step",
        "mean of the squares",
        proximal("(w - got[name]).square().mean() / 2"),
        FEDPROX,
    ),
    "a term that pushes": ("wrong_local_step", "wrong sign", proximal("-(w - got[name]).square().sum() / 2"), FEDPROX),
    "an anchor at zero": ("wrong_local_step", "towards zero", proximal("w.square().sum() / 2"), FEDPROX),
    "an anchor before the load": (
        "wrong_local_step",
        "another model",
        proximal("(w - old[name]).square().sum() / 2")
        | {LOAD: f"    old = tensors(arrays_of(model.state_dict()))\n{LOAD}"},
        FEDPROX,
    ),
    "a correction reversed": (
        "wrong_local_step",
        "cᵢ − c, which adds to its drift",
        scaffold("own[name] - server[name]"),
        SCAFFOLD,
    ),
    "no own control": ("wrong_local_step", "does not subtract", scaffold("server[name]"), SCAFFOLD),
    "epochs left out of the control": ("wrong_local_step", "about 2 times", scaffold(steps="len(loader)"), SCAFFOLD),
}

COUNT = "arrays_of(out), len(loader.dataset)"
# These show in a call's reply, and so have no line of their own.
MISTAKES = {
    "never loaded": ("global_model_ignored", "does not depend", {LOAD: ""}),
    "loaded in round 1 only": (
        "global_model_ignored",
        "does not depend",
        {LOAD: f"    config['round'] == 1 and {LOAD.strip()}\n"},
    ),
    "old weights": ("update_not_sent", "received", sending("out = got")),
    "another model trained": (
        "update_not_sent",
        "received",
        sending("(fresh := Net()).load_state_dict(got); out = fresh.state_dict()"),
    ),
    "the size of the test set": (
        "wrong_example_count",
        "size of the test set",
        {COUNT: "arrays_of(out), len(loaders(site, 0)[1].dataset)"},
    ),
    "batches in evaluation": (
        "wrong_example_count",
        "evaluates 48 examples",
        {"{}, len(loader.dataset)": "{}, len(loader)"},
    ),
    "shard 0": ("same_data", "clients 0 and 1", {"site * SHARD": "0"}),
    "a fixed rate": ("setting_ignored", "changing lr", {'config["lr"]': "0.1"}),
}
STEP_CHECK, LEARNS = "the local step is the algorithm's", "the model learns"
# Each design has the checks that it leaves unmade, its edits, and the server.
DESIGNS = {
    "as written": ([], {}),
    "forward()": ([], FORWARD),
    "augmentation and duplicates": ([], JITTER | DUPLICATES),
    "one test set for all": ([], {"rows[TRAINING:]": "torch.arange(3 * SHARD, 3 * SHARD + 48)"}),
    "no held-out rows": (
        ["evaluation uses other rows"],
        {", DataLoader(held_out, batch_size=16)": ", None", "_, loader = loaders": "loader, _ = loaders"},
    ),
    "a public pool": (
        ["the shards do not overlap"],
        {"rows[:TRAINING]": "torch.cat([rows[:TRAINING], torch.arange(16) + 3 * SHARD])"},
    ),
    "a seed on import": (
        ["the shards do not overlap"],
        {
            "site * SHARD + torch.randperm(SHARD, generator=generator)": "ORDER.setdefault(0, "
            "torch.randperm(3 * SHARD)).split(SHARD)[site]",
            HEAD: f"ORDER = {{}}\ntorch.manual_seed(0)\n\n\n{HEAD}",
        },
    ),
    "a loader that only reads the rows": (
        ["the weight counts the examples"],
        {
            "for x, y in loader:\n            opt": "for x, y in [[one[:50] for one in ALL(loader)]]:\n            opt",
            HEAD: f"def ALL(loader): return next(iter(DataLoader(loader.dataset, 99)))\n{HEAD}",
        },
    ),
    "a few shuffled steps": ([], {STEP: f"{STEP}            break\n"}),
    "accumulation": (
        [],
        looping("(cross_entropy(model(x), y) / 5).backward()")
        | {OUT: f"        optimizer.step()\n        optimizer.zero_grad()\n{OUT}"},
    ),
    "frozen layers": (
        [],
        {OPTIMIZER: "    model.body.requires_grad_(False)\n" + OPTIMIZER.replace("model.", "model.head.")},
    ),
    "a personal head": (
        [],
        {LOAD: f"{LOAD}    state and model.head.load_state_dict(tensors(state['head']))\n"}
        | sending("state['head'] = arrays_of(model.head.state_dict())"),
    ),
    "a global model and generator": (
        [],
        ONE_MODEL | {"shuffle=True": "shuffle=True, generator=SHARED", HEAD: f"SHARED = torch.Generator()\n\n\n{HEAD}"},
    ),
    "a layout of its own": (
        [],
        loading("got['body.0.weight'] = got['body.0.weight'].T")
        | sending("out['body.0.weight'] = out['body.0.weight'].T"),
    ),
    "a teacher": (
        [],
        {
            LOAD: f"{LOAD}    (teacher := Net()).load_state_dict(got)\n",
            BACK: f"            loss = loss + (model(x) - teacher(x)).square().mean() / 9\n{BACK}",
        },
    ),
    "steps by hand": ([], PLAIN | looping("model.zero_grad()", *BY_HAND)),
    "torch.func": ([], FUNCTIONAL),
    "Trainer and PEFT": ([], TRAINER),
    "a closure": ([], looping(*CLOSURE)),
    "L-BFGS": (
        [STEP_CHECK],
        PLAIN | looping(*CLOSURE) | {"SGD(model.parameters(),": "LBFGS(model.parameters(), max_iter=2,"},
    ),
    "adversarial examples": (
        [],
        looping(
            "for _ in range(3):",
            "    optimizer.zero_grad(); cross_entropy(model(x := x.detach().requires_grad_()), y).backward()",
            "    x = x + x.grad.sign() / 99",
            "optimizer.zero_grad(); cross_entropy(model(x.detach()), y).backward(); optimizer.step()",
        ),
    ),
    "Monte Carlo dropout": (
        ["the metrics are those of the rows"],
        {"logits = model(x)": "model.body[3].train(); logits = (model(x) + model(x)) / 2"},
    ),
    "a slow run": ([LEARNS], PLAIN, {"lr": 1e-5}),
    "privacy noise": (
        [LEARNS],
        sending("out['body.0.weight'] = out['body.0.weight'] + 9 ** config['round'] * torch.randn(WIDTH, WIDTH)"),
    ),
    "FedProx with clipping and decay": (
        [],
        proximal("(w - got[name]).square().sum() / 2 + w.square().sum() / 50")
        | MOMENTUM
        | {STEP: f"            nn.utils.clip_grad_norm_(model.parameters(), 0.2)\n{STEP}"},
        FEDPROX,
    ),
    "FedProx in an optimizer": ([], own_optimizer(1), FEDPROX),
    "FedProx in mixed precision": (
        [],
        {LOAD: f"{LOAD}    scaler = torch.amp.GradScaler('cpu')\n"}
        | {
            LOSS: proximal()[LOSS].replace(
                "            loss = cross", "            with torch.autocast('cpu'): loss = cross"
            ),
            "loss.backward": "scaler.scale(loss).backward",
            "optimizer.step()": "scaler.step(optimizer); scaler.update()",
        },
        FEDPROX,
    ),
    "SCAFFOLD": ([], scaffold(), SCAFFOLD),
    "SCAFFOLD after the step": ([], scaffold(after_step=True), SCAFFOLD),
}


@pytest.fixture
def wards(tmp_path, monkeypatch):
    monkeypatch.setenv(errors.APP_VARIABLE, str(tmp_path))
    return lambda edits, options=None: Wards(tmp_path, edits, **options or {})


def messages(verdicts, *statuses):
    return {one.cause or name: one.message for name, one in verdicts.items() if one.status in statuses}


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_named_alone_with_its_line(wards, bug):
    cause, words, *app = BUGS[bug]
    failed = messages(wards(*app).verdicts(), "FAIL")
    assert list(failed) == [cause], failed
    assert words in failed[cause]
    assert re.match(r"ward\.py, line \d+, in \w+: ", failed[cause])


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_a_reply_is_named_alone_with_its_place(wards, mistake):
    cause, words, edits = MISTAKES[mistake]
    failed = messages(wards(edits).verdicts(), "FAIL")
    assert list(failed) == [cause], failed
    assert failed[cause].startswith("ward.py, ") and words in failed[cause]


@pytest.mark.parametrize("design", DESIGNS)
def test_a_design_is_no_failure(wards, design):
    unmade, *app = DESIGNS[design]
    found = messages(wards(*app).verdicts(), "FAIL", "SKIP", "INCONCLUSIVE")
    assert list(found) == unmade, found


def test_a_correction_that_is_left_out_is_a_wrong_step(wards):
    failed = messages(wards(scaffold("0"), SCAFFOLD).verdicts(), "FAIL")
    assert list(failed) == ["wrong_local_step", "record_ignored"]
    assert "no correction reaches its steps" in failed["wrong_local_step"]


def test_training_that_ends_in_nan_does_not_learn(wards):
    failed = messages(wards({"loss.backward": "(loss - loss).sqrt().backward"}).verdicts(), "FAIL")
    assert "NaN" in failed["not_learning"]


def test_only_one_whole_call_grows_with_the_epochs(wards):
    def steps_of_probes(epochs):
        federation = wards({STEP: f"{STEP}            STEPS.append(1)\n"}, {"epochs": epochs})
        federation.steps.clear()
        federation.verdicts()
        return len(federation.steps)

    assert steps_of_probes(12) - steps_of_probes(2) == 10 * 5


def test_duplicates_alone_are_never_taken_for_a_leak():
    rng = np.random.default_rng(0)
    for _ in range(300):
        rows = rng.integers(rng.choice([20, 300, 2000]), size=400).tolist()
        cut = rng.integers(200, 380)
        assert not overlap(Rows(inputs=Counter(rows[:cut])), Rows(inputs=Counter(rows[cut:]))).is_leak
