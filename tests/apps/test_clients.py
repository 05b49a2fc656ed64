"""The probes of a Flower app's clients: each mistake is named, and no design is taken for one."""

import pytest
from helpers import FLOWER_APP, LEGACY_APP, NUMPY_APP, failures, remarks, unjudged

LOAD = '    model.load_state_dict(message.content["arrays"].to_torch_state_dict())\n'
SEND, FIT = "ArrayRecord(model.state_dict())", "    task.fit("
OWN_GENERATOR = {"np.random.permutation": "np.random.default_rng().permutation"}


def sending(condition, sent="model.state_dict()"):
    return f"ArrayRecord({{name: tensor for name, tensor in {sent}.items() if {condition}}})"


def partly(condition):
    """Server and clients exchange only those tensors."""
    client = {SEND: sending(condition), ".to_torch_state_dict())": ".to_torch_state_dict(), strict=False)"}
    return client, {"ArrayRecord(task.Net().state_dict())": sending(condition, "task.Net().state_dict()")}


PARAMETERS_ONLY, WITHOUT_NORM = partly("name.endswith(('weight', 'bias'))"), partly("'norm' not in name")
KEEP = {
    FIT: "    if 'own' in context.state:\n"
    f"        model.norm.load_state_dict(context.state['own'].to_torch_state_dict())\n{FIT}",
    '["lr"])\n': '["lr"])\n    context.state["own"] = ArrayRecord(model.norm.state_dict())\n',
}
# The unit tests have more forms of these mistakes.
MISTAKES = {
    "one model for all calls, never loaded": (
        "global_model_ignored",
        {LOAD: "", "    model = task.Net()\n": "", "app = ClientApp()": "app, model = ClientApp(), task.Net()"},
    ),
    "batches": ("wrong_example_count", {"len(loader.dataset)": "len(loader)"}),
    "shard 0, own seed": (
        "same_data",
        {'context.node_config["partition-id"]': "0", FIT: f"    task.torch.manual_seed(context.node_id)\n{FIT}"},
    ),
    "epochs": ("setting_ignored", {'context.run_config["local-epochs"]': "2"}),
    "evaluation": ("evaluation_ignores_model", {"task.score(candidate": "task.score(task.Net()"}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_alone_with_its_place(app, mistake):
    cause, edits = MISTAKES[mistake]
    record = app(FLOWER_APP, {"client_app.py": edits})
    assert failures(record) == [cause]
    assert f"sites/client_app.py, {'evaluate' if mistake == 'evaluation' else 'train'}: " in remarks(record)


def test_an_optimizer_on_another_model_is_seen_although_batchnorm_moves(app):
    record = app(FLOWER_APP, {"task.py": {"SGD(model.parameters()": "SGD(Net().parameters()"}})
    assert failures(record) == ["update_not_sent"]
    assert "build the optimizer on the model" in remarks(record)


def test_an_accuracy_that_stays_at_chance_is_no_evidence(app):
    edits = {"task.score(candidate, held_out)": "(task.score(candidate, held_out) and {'accuracy': 0.5})"}
    record = app(FLOWER_APP, {"client_app.py": edits}, num_rounds=1)
    assert (failures(record), unjudged(record)) == ([], ["evaluation uses the model"])


def test_a_teacher_whose_statistics_move_is_no_unsent_state(app):
    teacher = {"    model.train()": "    teacher = Net()", "(model(x), y).back": "(model(x) + teacher(x) / 9, y).back"}
    assert failures(app(FLOWER_APP, {"task.py": teacher})) == []


def test_statistics_that_are_dropped_are_named(app):
    record = app(FLOWER_APP, dict(zip(("client_app.py", "server_app.py"), PARAMETERS_ONLY, strict=True)))
    assert failures(record) == ["state_not_sent"]
    assert "norm.running_mean, norm.running_var" in remarks(record)


@pytest.mark.parametrize(
    ("client", "server", "said"),
    [
        ({}, {}, "tensors that changed are in the reply"),
        ({FIT: f"    model.hidden.requires_grad_(False)\n{FIT}"}, {}, "tensors that changed are in the reply"),
        (WITHOUT_NORM[0] | KEEP, WITHOUT_NORM[1], "keeps norm.weight"),
        (WITHOUT_NORM[0] | KEEP, {}, "keeps norm.weight"),
        (*WITHOUT_NORM, "right only for personal layers"),
        (PARAMETERS_ONLY[0] | KEEP, PARAMETERS_ONLY[1], "keeps norm.running_mean"),
        ({FIT: f"    task.torch.seed()\n{FIT}"}, {}, "depends on lr, run_config local-epochs"),
    ],
    ids=["plain", "frozen", "FedBN", "FedBN from a whole model", "personal, kept unseen", "own statistics", "clock"],
)
def test_a_design_passes(app, client, server, said):
    record = app(FLOWER_APP, {"client_app.py": client, "server_app.py": server})
    assert (failures(record), unjudged(record)) == ([], [])
    assert said in remarks(record)


@pytest.mark.parametrize("noise", [{}, OWN_GENERATOR], ids=["seeded", "own generator"])
@pytest.mark.parametrize(
    ("causes", "edits"),
    [
        ([], {}),
        (["global_model_ignored"], {"descend(received": "descend([np.zeros((50, 8)), np.zeros(8)]"}),
        (["update_not_sent"], {"ArrayRecord(trained)": "ArrayRecord(received)"}),
        (["same_data"], {'context.node_config["partition-id"]': "0"}),
        (["setting_ignored"], {'message.content["config"]["lr"]': "0.1"}),
        (["evaluation_ignores_model"], {'predict(message.content["arrays"].to_numpy_ndarrays(), x)': "1 / 8"}),
    ],
)
def test_an_app_without_torch_is_judged_through_its_own_noise(app, causes, edits, noise):
    record = app(NUMPY_APP, {"client.py": edits | noise})
    assert (failures(record), unjudged(record)) == (causes, [])


def test_a_count_that_nothing_shows_is_not_passed(app):
    record = app(NUMPY_APP, {"client.py": {"len(x)})}": "4})}"}})
    assert (failures(record), unjudged(record)) == ([], ["the weight counts the examples"])


def test_a_template_without_data_is_no_alarm(app):
    edits = {
        'x, y = shard(context.node_config["partition-id"])': "x = [0]",
        'descend(received, x, y, message.content["config"]["lr"])': "[a + np.random.rand(*a.shape) for a in received]",
        "loss = -np.log(": "loss = np.random.rand()  # ",
    }
    record = app(NUMPY_APP, {"client.py": edits, "server.py": {'"lr": context': '"step": context'}})
    assert (failures(record), unjudged(record)) == ([], [])
    assert "placeholder" in remarks(record)


@pytest.mark.parametrize(
    ("causes", "edits", "said"),
    [
        ([], {}, "depends on proximal_mu, run_config local-epochs"),
        ([], {"self.x.split(16)": "(self.x,)"}, "depends on proximal_mu"),
        (["setting_ignored"], {".detach().clone()": ""}, "client.py, Site.fit: changing proximal_mu"),
        (["wrong_local_step"], {"(new - old).square().sum()": "(new - old).norm()"}, "docstring of Flower's own"),
        (["wrong_example_count"], {"len(self.x), {}": "len(self.x) // 16, {}"}, "the number of batches"),
        (["global_model_ignored"], {"self.load(parameters)\n        anchor": "anchor"}, "Site.fit"),
    ],
)
def test_a_legacy_app(app, causes, edits, said):
    record = app(LEGACY_APP, {"client.py": edits})
    assert (failures(record), unjudged(record)) == (causes, [])
    assert said in remarks(record)
    assert (record.params["num_clients"], record.params["strategy"]) == (3, "fedprox")
