"""What an experiment cannot show, read from its expanded grid. Nothing is trained."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import yaml

from fltest._base.secrets import shown_value
from fltest.config.data import has_dataset, source_of
from fltest.config.knobs import DEFAULTS, MODELS, MODELS_WITH_BUFFERS, written
from fltest.config.schema import Config, written_run
from fltest.config.spec import RunSpec
from fltest.data.loading import describe
from fltest.defenses import NormClip
from fltest.records.reports import Pitfall

NAIVE_ATTACKS = {"gaussian", "label_flip", "sign_flip", "nan", "inflated_count"}
PRIVACY_ATTACKS = {"dlg", "membership_inference"}
STRONG_ATTACKS = {"backdoor", "model_replacement", "little_is_enough", "little_is_enough_cropped_backdoor"}
MNIST_LIKE = {"mnist", "fashion_mnist", "fashion_mnist_mini"}


@dataclass(frozen=True)
class _Found:
    id: str
    severity: Literal["high", "medium", "low"]
    message: str
    key: str
    fix: Callable[[Any], Any]  # the key's value as written, to a value that clears the finding
    as_list: bool = False  # the fix fuzzes the knob, which only the top level can do


def find_pitfalls(config: Config, specs: Sequence[RunSpec]) -> list[Pitfall]:
    """Every pitfall of this grid, each with YAML that clears it."""
    specs = [spec for spec in specs if has_dataset(spec)]  # its data, model and attacks are not the config's
    found = [*_threats(specs), *_data(specs), *_blind_spots(specs)] if specs else []
    return [
        Pitfall(id=item.id, severity=item.severity, message=item.message, fragment=_fragment(config, item))
        for item in found
    ]


def _adding(*entries: Any) -> Callable[[Any], Any]:
    def fix(value: Any) -> list[Any]:
        before = value if isinstance(value, list) else [value]
        return [*before, *(entry for entry in entries if entry not in before)]

    return fix


def _fragment(config: Config, found: _Found) -> str:
    """Entries of `runs` that override the key would undo the fix, so they are rewritten with it."""
    fragment = {found.key: found.fix(written(getattr(config, found.key)))}
    runs = [written_run(run) for run in config.runs]
    for run in (run for run in runs if "run_config" in run):
        run["run_config"] = {
            key: [shown_value(key, one) or one for one in some] for key, some in run["run_config"].items()
        }
    if found.as_list and all(found.key in run for run in runs):
        fragment["runs"] = [*runs, {key: value for key, value in runs[0].items() if key not in (found.key, "name")}]
    elif not found.as_list and any(found.key in run for run in runs):
        fragment["runs"] = [run | {found.key: found.fix(run[found.key])} if found.key in run else run for run in runs]
    return yaml.safe_dump(fragment, default_flow_style=None, sort_keys=False, allow_unicode=True)


def _is_weak_noise(name: str, params: dict[str, Any]) -> bool:
    return name == "gradient_noise" and not 0 < params.get("sigma", 0.01) < 1


def _with_sound_noise(defenses: list[Any]) -> list[Any]:
    return [
        {**entry, "params": {**entry["params"], "sigma": 0.01}}
        if isinstance(entry, dict) and _is_weak_noise(entry["name"], entry["params"])
        else entry
        for entry in defenses
    ]


def _threats(specs: Sequence[RunSpec]) -> Iterator[_Found]:
    attacks = {attack.name for spec in specs for attack in spec.attacks}
    if attacks <= NAIVE_ATTACKS:
        what = f"only naive attacks ({', '.join(sorted(attacks))}) are" if attacks else "no attack is"
        strong = _adding({"name": "model_replacement", "target_clients": [0]})
        message = f"{what} tried, so nothing shows how the system stands up to a determined client"
        yield _Found("P1_threat_models", "medium" if attacks else "high", message, "attacks", strong)
    if any(_is_weak_noise(defense.name, defense.params) for spec in specs for defense in spec.defenses):
        message = "gradient_noise has sigma 0, which gives no privacy, or 1 and above, which drowns the model"
        yield _Found("P4_misconfig_dp", "high", message, "defenses", _with_sound_noise)
    if not attacks & PRIVACY_ATTACKS:
        message = "no privacy attack is tried, so leakage that leaves accuracy intact goes unseen"
        yield _Found("P5_subtle_leakage", "medium", message, "attacks", _adding("membership_inference"))
    attacked = [spec for spec in specs if any(attack.name in STRONG_ATTACKS for attack in spec.attacks)]
    blunting = [
        spec
        for spec in attacked
        if spec.strategy.definition().clips
        or any(isinstance(defense.built_in(), NormClip) for defense in spec.defenses)
    ]
    if blunting and not any(spec.strategy.definition().is_robust for spec in attacked):
        message = "only clipping or noise faces a strong attack; they blunt it, and a robust rule can reject it"
        yield _Found("P6_user_expertise", "medium", message, "strategy", _adding("median"), as_list=True)


def _skew(specs: Sequence[RunSpec]) -> str:
    return "quantity" if specs[0].task == "regression" else "dirichlet"


def _data(specs: Sequence[RunSpec]) -> Iterator[_Found]:
    if {spec.dataset for spec in specs} <= MNIST_LIKE:
        message = "only MNIST-like data is used; it is easy, and results on it rarely carry over"
        yield _Found("P2_dataset", "medium", message, "dataset", _adding("cifar10"), as_list=True)
    if all(spec.data_distribution == "iid" for spec in specs):
        message = "every client's data is IID, and real clients' is not"
        yield _Found("P3_iid_only", "high", message, "data_distribution", _adding(_skew(specs)), as_list=True)
    if not any("per_client" in spec.metrics for spec in specs):
        message = "only the global accuracy is measured, which hides the clients that the model serves badly"
        yield _Found("P3_no_personalized", "medium", message, "metrics", _adding("per_client"))


def _blind_spots(specs: Sequence[RunSpec]) -> Iterator[_Found]:
    if all(spec.data_distribution in ("iid", "pathological") for spec in specs):
        message = "all shards are about equally large, so a wrong weighting of clients barely shows"
        yield _Found("D1_equal_shards", "high", message, "data_distribution", _adding(_skew(specs)), as_list=True)
    has_images = all(describe(source_of(spec)).has_images for spec in {one.dataset: one for one in specs}.values())
    if has_images and all(spec.model_name in MODELS and spec.model_name not in MODELS_WITH_BUFFERS for spec in specs):
        message = "no model has buffers, the commonest trigger of framework bugs"
        yield _Found("D2_no_buffers", "medium", message, "model_name", _adding("LeNetBN"), as_list=True)
    if all(spec.num_rounds == 1 for spec in specs):
        message = "one round cannot show a stale model, or state that is kept wrongly between rounds"
        yield _Found("D3_one_round", "high", message, "num_rounds", _adding(3), as_list=True)
    if len({spec.seed for spec in specs}) == 1:
        message = "one seed cannot tell an effect from luck"
        more = _adding(DEFAULTS["seed"], specs[0].seed + 1)
        yield _Found("D4_one_seed", "low", message, "seed", more, as_list=True)
