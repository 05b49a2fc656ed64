"""A run's data: where it comes from, what follows from it, and what cannot go with it."""

from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fltest._base.usercode import is_reference
from fltest.config.knobs import CLASS_LOSSES, DEFAULTS, IMAGE_MODELS, has_own_task
from fltest.config.spec import RunSpec
from fltest.data.catalog import DATASETS, HUB_DATASETS, is_hub
from fltest.data.loading import describe, is_table
from fltest.data.source import Source

_COLUMNS = ("label_column", "partition_column", "feature_columns", "input_column", "test_dataset")
_ON_EXAMPLES = ("label_flip", "backdoor", "little_is_enough_cropped_backdoor", "dlg")  # these attacks need classes


def has_dataset(spec: RunSpec) -> bool:
    """An app and a user's task bring their own, and a hunt has none."""
    return not (spec.app or spec.hunt or has_own_task(spec))


def source_of(spec: Any) -> Source:
    """Without what makes no difference to its arrays, so that runs share them."""
    fields = {"dataset": spec.dataset, "base_dir": spec.base_dir, "image_size": spec.image_size}
    cache = Path(spec.dataset_cache_path).expanduser()
    if spec.dataset in DATASETS:
        fields["cache"] = str(cache.absolute())
    elif spec.dataset.endswith(".npz"):
        fields["task"] = spec.task
    else:
        fields |= HUB_DATASETS.get(spec.dataset, {})
        if spec.dataset in HUB_DATASETS and (cache / spec.dataset).is_dir():
            fields["dataset"] = str((cache / spec.dataset).absolute())
        fields |= {name: getattr(spec, name) for name in (*_COLUMNS, "dataset_subset") if getattr(spec, name)}
        fields |= {"task": spec.task, "split_seed": spec.partition_seed}
    model = spec.model_name if is_hub(spec.model_name) else None
    has_tokens = spec.tokenizer or (model and fields.get("input_column"))
    tokens = {"tokenizer": spec.tokenizer or model, "max_tokens": spec.max_tokens} if has_tokens else {}
    return Source(**fields, **tokens, hub_model=model)


def with_data(knobs: dict[str, Any], base_dir: str) -> dict[str, Any]:
    """A spec's fields: these knobs, the dataset's sizes, and what it implies for the knobs that are not set."""
    chosen = SimpleNamespace(**DEFAULTS | knobs, base_dir=base_dir)
    if has_own_task(chosen):
        return knobs | {"channels": 0, "num_classes": 0}
    facts, implied = describe(source_of(chosen)), dict[str, Any]()
    if not facts.has_images:
        implied["model_name"] = "MLP"
    if facts.is_regression:
        implied["loss_fn"], knobs = "MSELoss", knobs | {"task": "regression"}
    if facts.sites and chosen.data_distribution == "natural":
        implied["num_clients"] = facts.sites
    return implied | knobs | {"channels": facts.channels, "num_classes": facts.num_classes}


def data_clashes(spec: RunSpec) -> Iterator[str]:
    """Why the spec cannot train on its dataset."""
    source, name = source_of(spec), spec.dataset
    facts, is_natural = describe(source), spec.data_distribution == "natural"
    is_arrays = name in DATASETS or name.endswith(".npz")
    usable = _COLUMNS if is_table(name) else () if is_arrays else ("label_column", "partition_column", "input_column")
    for key in _COLUMNS:
        if getattr(spec, key) and key not in usable:
            yield f"{key}: it means nothing for dataset {name}; remove it"
    if spec.dataset_subset and (is_arrays or is_table(name)) and not name.lower().endswith(".xlsx"):
        yield f"dataset_subset: dataset {name} has no subsets or sheets; remove it"
    if is_natural and not facts.sites:
        yield f"data_distribution: natural needs a partition_column, or client_train in an .npz, and {name} has none"
    elif is_natural and spec.num_clients > facts.sites:
        yield f"num_clients: {spec.num_clients} is more than the {facts.sites} sites of {name}; leave it out"
    elif not is_natural and spec.num_clients > spec.dataset_partitions:
        yield f"num_clients: {spec.num_clients} is more than dataset_partitions ({spec.dataset_partitions}); raise that"
    if spec.task == "regression":
        yield from _regression_clashes(spec, is_regression=facts.is_regression)
    elif spec.data_distribution == "pathological" and spec.classes_per_partition > spec.num_classes:
        yield (
            f"classes_per_partition: {spec.classes_per_partition} is more than "
            f"the {spec.num_classes} classes of dataset {name}"
        )
    if not facts.has_images and spec.model_name in IMAGE_MODELS:
        yield f"model_name: {spec.model_name} needs images, and dataset {name} is flat; use MLP"
    if facts.has_text and not source.tokenizer:
        yield f"tokenizer: dataset {name} is text, so name one, as in hf:distilbert/distilbert-base-uncased"
    elif facts.has_text and spec.model_name == "MLP":
        yield f"model_name: MLP cannot read the tokens of {name}; name a hub model, or your own"
    elif spec.tokenizer and not facts.has_text:
        yield f"tokenizer: dataset {name} has no `input_column` of text; remove it"


def _regression_clashes(spec: RunSpec, *, is_regression: bool) -> Iterator[str]:
    if not is_regression:
        yield f"task: dataset {spec.dataset} has classes, and no amounts"
    elif spec.loss_fn in CLASS_LOSSES:
        yield f"loss_fn: {spec.loss_fn} needs classes; for regression use MSELoss, or leave it out"
    if spec.data_distribution in ("dirichlet", "pathological"):
        yield f"data_distribution: {spec.data_distribution} needs classes; for regression use iid, quantity or natural"
    for attack in spec.attacks:
        if attack.name in _ON_EXAMPLES:
            yield f"attacks: {attack.name} needs classes, and the task is regression"


def own_task_clashes(spec: RunSpec) -> Iterator[str]:
    """What needs FLTest's own data or training."""
    names = [*spec.metrics, spec.strategy.name, *(attack.name for attack in spec.attacks)]
    needy = (*_ON_EXAMPLES, "little_is_enough", "membership_inference", "qfedavg", "per_client", "federated")
    for name in [*filter(needy.__contains__, names), *filter(is_reference, spec.metrics)]:
        yield f"task: {name} needs FLTest's own examples and training, which {spec.task} replaces"
    if spec.trainer == "framework":
        yield f"trainer: {spec.task} has its own"


def data_notices(spec: RunSpec) -> Iterator[str]:
    """What the dataset has, and the run does not use."""
    if not has_dataset(spec):
        return
    facts = describe(source_of(spec))
    yield from facts.notes
    if facts.sites and spec.data_distribution != "natural":
        yield f"{spec.dataset} has {facts.sites:,} sites, which are mixed unless `data_distribution: natural`"
    elif facts.sites > spec.num_clients:
        yield f"{spec.dataset} has {facts.sites:,} sites, of which num_clients takes the first {spec.num_clients}"
