"""A failing config as plain data, and the steps that make it simpler."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fltest._base.usercode import is_reference
from fltest.config.backends import REFERENCE, has_engines
from fltest.config.environments import is_release
from fltest.config.knobs import DEFAULTS, KNOBS, written
from fltest.config.spec import RunSpec
from fltest.data.catalog import BUNDLED, DATASETS, HUB_DATASETS, is_hub

Step = dict[str, Any]  # knobs to replace
_SIMPLER_MODELS = ["MLP", "LeNet", "LeNetBN"]
_KEPT_AS_THEY_ARE = ("timeout", "dataset_cache_path")


@dataclass(frozen=True)
class Case:
    """A config without lists."""

    knobs: dict[str, Any]  # every knob, as a config would write it
    runs: list[dict[str, Any]]
    testing: dict[str, Any]

    @classmethod
    def of(cls, specs: Sequence[RunSpec], testing: dict[str, Any]) -> "Case":
        """The config that makes these specs."""
        first = specs[0]
        knobs = {
            name: written(getattr(first, name) if knob.matters(first) else DEFAULTS[name])
            for name, knob in KNOBS.items()
        }
        runs = []
        for spec in specs:
            run = {"framework": spec.framework, "python": spec.python, "implementation": spec.implementation}
            run["name"] = None if spec.run_name == spec.framework else spec.run_name
            run["engine"] = spec.engine if has_engines(spec.framework) and spec.engine != DEFAULTS["engine"] else None
            runs.append({key: value for key, value in run.items() if value})
        return cls(knobs | {"engine": DEFAULTS["engine"]}, runs, testing)

    def after(self, step: Step) -> "Case":
        """The case with that step taken."""
        return replace(self, knobs=self.knobs | step)

    def data(self) -> dict[str, Any]:
        """The config as plain data, without its defaults."""
        changed = {name: value for name, value in self.knobs.items() if value != written(DEFAULTS[name])}
        return {**changed, "runs": self.runs, **({"testing": self.testing} if self.testing else {})}

    def steps(self) -> Iterator[list[Step]]:
        """For each knob its simpler values, boldest first."""
        for name, value in self.knobs.items():
            if values := self._simpler(name, value):
                yield [{name: simpler} for simpler in values]

    def _simpler(self, name: str, value: Any) -> list[Any]:
        match name:
            case "num_rounds" | "num_clients":
                return sorted({count for count in (1, 2, 3, value // 2, value - 1) if 0 < count < value})
            case "dataset_partitions":  # more shards are smaller shards
                return [count for count in (400, 100) if count > value]
            case "dataset":
                return [] if value == BUNDLED else [BUNDLED]
            case "model_name":
                return _SIMPLER_MODELS[: _SIMPLER_MODELS.index(value)] if value in _SIMPLER_MODELS else _SIMPLER_MODELS
            case "attacks" | "defenses":
                fewer = [value[:place] + value[place + 1 :] for place in range(len(value))]
                return [[], *fewer] if len(value) > 1 else fewer
            case "strategy" if isinstance(value, dict):
                return [written(DEFAULTS[name]), value["name"]]
            case "engine":
                simulated = any(has_engines(run["framework"]) and "engine" not in run for run in self.runs)
                return ["inprocess"] if simulated and value != "inprocess" else []
            case "max_test_data_size" if value < DEFAULTS[name]:
                return []
        default = written(DEFAULTS[name])
        return [] if value == default or name in _KEPT_AS_THEY_ARE else [default]

    def standalone(self, name: str, base_dir: str, folder: Path) -> dict[str, Any]:
        """The config for a file in `folder`, with something to compare so that `fltest diff` takes it."""
        data = {"name": name, **self.data()}
        if len(self.runs) == 1 and "determinism" not in self.testing:
            if self.runs[0]["framework"] == REFERENCE:
                data["testing"] = {**self.testing, "determinism": {"enabled": True}}
            else:
                data["runs"] = [{"framework": REFERENCE}, *self.runs]
        return {key: _rebased(key, value, base_dir, folder) for key, value in data.items()}


def _rebased(key: str, value: Any, base_dir: str, folder: Path) -> Any:
    if key in ("params", "testing"):
        return value
    if isinstance(value, list):
        return [_rebased(key, item, base_dir, folder) for item in value]
    if isinstance(value, dict):
        return {inner: _rebased(inner, item, base_dir, folder) for inner, item in value.items()}
    if not isinstance(value, str):
        return value
    if is_hub(value):
        local = Path(base_dir, value.removeprefix("hf:"))
        return f"hf:./{os.path.relpath(local, folder)}" if local.is_dir() else value
    if (key == "python" and not is_release(value)) or (
        key.endswith("dataset") and value not in (*DATASETS, *HUB_DATASETS)
    ):
        return value if value.startswith(("/", "~")) else os.path.relpath(Path(base_dir, value), folder)
    if is_reference(value):
        place, _, name = value.rpartition(":")
        beside = Path(base_dir, place if place.endswith(".py") else place.replace(".", "/") + ".py")
        if beside.exists() and (place.endswith(".py") or "." not in place):
            return f"{os.path.relpath(beside, folder)}:{name}"
    return value
