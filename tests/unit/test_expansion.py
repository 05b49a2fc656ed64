import itertools
import math

import pytest
from helpers import command, config_of, specs_of
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from fltest import ConfigError
from fltest.config.knobs import KNOBS
from fltest.config.sampling import Space
from fltest.core.config import FUZZABLE_KNOBS

VALUES = {
    "dataset": ["mnist", "cifar10", "cifar100"],
    "data_distribution": ["iid", "dirichlet", "pathological"],
    "model_name": ["MLP", "LeNet", "ConvNet"],
    "num_clients": [7, 10, 20],
    "num_rounds": [1, 2, 3],
    "client_epochs": [1, 2, 3],
    "client_lr": [0.1, 0.01, 0.001],
    "client_batch_size": [8, 16, 32],
    "client_weight_decay": [0, 0.1, 0.01],
    "seed": [1, 2, 3],
    "partition_seed": [1, 2, 3],
    "strategy": ["fedavg", "median", {"name": "krum", "params": {"num_byzantine": 2}}],
}
grids = st.lists(st.sampled_from(list(VALUES)), unique=True, max_size=4).flatmap(
    lambda names: st.fixed_dictionaries(
        {name: st.lists(st.sampled_from(VALUES[name]), min_size=1, unique_by=str) for name in names}
    )
)


def ids(specs):
    return [spec.run_id for spec in specs]


def test_the_documented_program_runs_without_torch(tmp_path):
    (tmp_path / "my_conf.yaml").write_text(
        "dataset: [mnist, cifar10]\ndata_distribution: [iid, dirichlet]\nnum_clients: [10, 20]\n"
        "runs: [{framework: reference}, {framework: flwr}]\n"
    )
    program = """
import sys
from fltest.core.config import load_config, FUZZABLE_KNOBS
from fltest.core.orchestrator import expand_run_specs
import fltest.commands.inspect, fltest.pipeline.assessor, fltest.reporting.page
specs = expand_run_specs(load_config("my_conf.yaml"))
print(len(specs), len({s.logical_key for s in specs}), (specs[0].channels, specs[-1].channels) == (1, 3))
print([name for name in ("torch", "flwr", "nvflare", "ray") if name in sys.modules])
"""
    assert command(tmp_path, "-c", program, program="python").stdout == "16 8 True\n[]\n"


def test_defaults_are_the_earlier_tools():
    (spec,) = specs_of()
    assert (spec.dataset, spec.model_name, spec.framework, spec.optimizer) == ("mnist", "LeNet", "reference", "SGD")
    assert (spec.num_clients, spec.num_rounds, spec.client_lr, spec.client_batch_size) == (10, 10, 0.01, 32)
    assert (spec.seed, spec.partition_seed, spec.dataset_partitions, spec.max_test_data_size) == (786, 42, 100, 2048)
    assert "dataset_partitions" not in FUZZABLE_KNOBS
    with pytest.raises(ValidationError):
        spec.seed = 1


def test_an_id_is_the_same_on_every_machine_and_in_every_release(tmp_path):
    keys = {"dataset": "cifar10", "strategy": "median", "runs": ["flwr"]}
    assert (
        ids(specs_of(**keys))
        == ids(specs_of(tmp_path, **keys, timeout=5, dataset_cache_path="x"))
        == ["51bec12b4920c113"]
    )


@given(grids, st.integers(1, 3))
def test_the_count_is_the_product_and_no_two_specs_share_an_id(grid, runs):
    specs = specs_of(**grid, runs=["reference", "flwr", "nvflare"][:runs])
    assert len(specs) == len(set(ids(specs))) == runs * math.prod(map(len, grid.values()))
    assert len({spec.logical_key for spec in specs}) * runs == len(specs)


@given(grids, st.randoms())
def test_order_changes_no_id(grid, random):
    shuffled = {name: random.sample(grid[name], len(grid[name])) for name in random.sample(list(grid), len(grid))}
    assert set(ids(specs_of(**grid, runs=["flwr", "nvflare"]))) == set(
        ids(specs_of(runs=["flare", "flower"], **shuffled))
    )


def test_a_knob_without_effect_changes_no_id():
    specs = specs_of(data_distribution=["iid", "dirichlet"], dirichlet_alpha=[0.1, 1.0])
    assert (len(specs), len(set(ids(specs)))) == (4, 3)
    assert len(set(ids(specs_of(optimizer="Adam", client_momentum=[0, 0.9])))) == 1


def test_only_what_names_the_implementation_is_outside_the_logical_key():
    runs = ["flwr", {"framework": "flwr", "engine": "inprocess"}, {"framework": "flwr", "python": "old/python"}]
    specs = specs_of(runs=[*runs, {"framework": "flwr", "attacks": ["sign_flip"]}])
    assert len(set(ids(specs))) == 4
    assert [spec.logical_key == specs[0].logical_key for spec in specs] == [True, True, True, False]
    assert [spec.run_name for spec in specs] == ["flwr", "flwr_2", "flwr_3", "flwr_4"]
    outside = [name for name, knob in KNOBS.items() if knob.scope != "experiment"]
    assert outside == [
        *("metrics", "engine", "transfer", "trainer", "cuda_graphs", "cuda_probe", "timeout", "dataset_cache_path")
    ]


def test_a_robust_defense_is_a_strategy():
    entry = {"name": "krum", "params": {"num_byzantine": 2}}
    assert (
        ids(specs_of(defenses=[entry]))
        == ids(specs_of(strategy=entry))
        == ids(specs_of(strategy=entry, defenses=[entry]))
    )
    with pytest.raises(ConfigError, match="keep one"):
        specs_of(strategy="fedavg", defenses=[entry])


def test_pairwise_covers_twelve_knobs_of_three_in_25_configs():
    specs = specs_of(**VALUES, fuzz={"method": "pairwise"}, runs=["flwr", "nvflare"])
    assert len(specs) <= 2 * 25
    for first, second in itertools.combinations(VALUES, 2):
        assert len({(getattr(spec, first), getattr(spec, second)) for spec in specs}) == 9
    reversed_lists = {name: values[::-1] for name, values in VALUES.items()}
    assert ids(specs) == ids(specs_of(**reversed_lists, fuzz={"method": "pairwise"}, runs=["flwr", "nvflare"]))


def test_strength_three_covers_triples():
    names = ["seed", "num_rounds", "client_lr", "model_name", "num_clients"]
    specs = specs_of(**{name: VALUES[name] for name in names}, fuzz={"method": "pairwise", "strength": 3})
    assert len(specs) < 3**5
    for triple in itertools.combinations(names, 3):
        assert len({tuple(getattr(spec, name) for name in triple) for spec in specs}) == 27


def test_a_larger_budget_keeps_the_earlier_draws():
    def drawn(budget, seed=0):
        return ids(specs_of(**VALUES, fuzz={"method": "random", "budget": budget, "seed": seed}))

    assert drawn(30)[:10] == drawn(10) != drawn(10, seed=1)
    assert len(set(drawn(30))) == 30
    assert drawn(1) == ["451677655995e015"]


def test_a_budget_beyond_the_space_draws_each_distinct_config_once():
    keys = {"data_distribution": ["iid", "dirichlet"], "dirichlet_alpha": [0.1, 1.0]}
    assert len(specs_of(**keys, fuzz={"method": "random", "budget": 99})) == 3


@pytest.mark.parametrize("fuzz", [{"method": "pairwise"}, {"method": "random", "budget": 50}])
def test_impossible_combinations_are_left_out_of_a_sample_and_refused_in_a_grid(fuzz):
    keys = {"strategy": ["fedavg", "bulyan"], "num_clients": [3, 7], "seed": [1, 2]}
    found = {(spec.strategy.name, spec.num_clients) for spec in specs_of(**keys, fuzz=fuzz)}
    assert found == {("fedavg", 3), ("fedavg", 7), ("bulyan", 7)}
    assert "covering 11 of 1" in Space(config_of(**keys, fuzz=fuzz)).coverage()
    with pytest.raises(ConfigError, match="combination num_clients 3, strategy bulyan"):
        config_of(**keys)
    with pytest.raises(ConfigError, match="no combination can run"):
        specs_of(strategy="bulyan", num_clients=[3, 4], fuzz=fuzz)
