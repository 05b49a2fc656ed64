"""Reading a config."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fltest._base.errors import ConfigError
from fltest.config.choices import as_list
from fltest.config.problems import combined_problems, field_problems, suspect_keys
from fltest.config.schema import Config
from fltest.config.yamlfile import read_yaml


def load_config(path: str | Path) -> Config:
    """Read and check a YAML or JSON config. A ConfigError lists every problem found."""
    data, duplicates = read_yaml(Path(path))
    return config_from_data(data, Path(path), duplicates)


def config_from_data(data: dict[str, Any], source: Path, problems: list[str] | None = None) -> Config:
    """`source` names the config in messages, and its folder is where relative paths start."""
    problems = list(problems or [])
    # Such keys hold anchors, as in Compose files.
    data = {key: value for key, value in data.items() if not str(key).startswith("x-")}
    suspect: set[str] = set()
    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        problems += field_problems(error, data)
        suspect = suspect_keys(error)
        config = Config.model_validate({key: value for key, value in data.items() if str(key) not in suspect})
    config._source, config._base_dir = source, str(source.absolute().parent)
    combined = combined_problems(config, knows_dataset=not _has_lost_dataset(data, suspect))
    problems += [line for line in combined if not any(key in line for key in suspect)]
    if problems:
        raise ConfigError(source, *problems)
    return config


def _has_lost_dataset(data: dict[str, Any], suspect: set[str]) -> bool:
    """Whether a dataset was dropped with the suspect keys, so that the default one stands in its place."""
    runs = as_list(data.get("runs")) if "runs" in suspect else []
    return "dataset" in suspect or any(isinstance(run, dict) and "dataset" in run for run in runs)
