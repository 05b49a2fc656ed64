"""What a folder says of the app in it, read without running it or importing its framework."""

import contextlib
import json
import math
import os
import re
import shlex
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fltest._base.errors import FLTestError
from fltest._base.model import suggest
from fltest._base.secrets import shown_value
from fltest._base.sources import own_imports, packages_named
from fltest._base.usercode import find_module
from fltest.config.commands import Command, read_command

Scalar = bool | int | float | str
APP_KNOBS = ("num_clients", "num_rounds", "strategy", "delays", "seed", "timeout")  # the rest is the app's own
RUN_CONFIG = "run_config."  # before an app's own key, where it stands beside the knobs
DEFAULT_NODES = 2  # as in both frameworks' own simulations
PLAIN = "torch"  # in place of a framework, for a script that uses none
RUNNERS = {
    "flwr": "fltest.frameworks.flower.app.run",
    "nvflare": "fltest.frameworks.nvflare.job.run",
    PLAIN: "fltest.apps.loops.run",
}
OLDEST_RELEASES = {"flwr": "1.5", "nvflare": "2.9", PLAIN: "2.4"}
_ENTRIES = ("pyproject.toml", "meta.json", "job.py")
_FLOWER_START = re.compile(rb"\b(start_(simulation|server|client|numpy_client)|run_simulation)\b")
_SIMULATION = re.compile(rb"\b(start|run)_simulation\(")
_NOT_THE_APPS = {".git", ".hg", ".snakemake", "__pycache__", ".ipynb_checkpoints", ".DS_Store"}


class App(NamedTuple):
    """A Flower app or an NVFlare job. `entry` is its pyproject.toml, its meta.json or its script.

    For a command, the app is the working folder, and `entry` only bears the script's name.
    """

    entry: Path
    framework: str
    components: tuple[
        str, ...
    ] = ()  # Flower's ServerApp and ClientApp, or the folders of an exported job's apps; a script has none
    run_config: Mapping[str, Scalar] | None = None  # None where it is not declared
    nodes: int | None = None
    uses_torch: bool = False  # known only once its cell has begun

    @property
    def folder(self) -> Path:
        """All of it is the app."""
        return self.entry.parent


def app_name(path: str, base_dir: str) -> str:
    """The name of its folder."""
    place = Path(os.path.normpath(Path(base_dir, os.path.expanduser(path)).absolute()))  # noqa: PTH111  never raises
    return (place.parent if place.suffix == ".py" or place.name in _ENTRIES else place).name or "app"


def describe_app(path: str, base_dir: str, command: str | None = None) -> App:
    """Raises FLTestError, naming the file, if there is no app or it is malformed."""
    try:
        place = Path(base_dir, Path(path).expanduser()).resolve(strict=True)
        if command:
            return _script(place, read_command(command))
        entries = [place / name for name in _ENTRIES] if place.is_dir() else [place]
        for entry in filter(Path.is_file, entries):
            if app := _read(entry, str(Path(path, entry.name)) if place.is_dir() else path):
                return app
        scripts = {file.name: file.read_bytes() for file in sorted(place.glob("*.py")) if file.is_file()}
        if len(simulations := [name for name in scripts if _SIMULATION.search(scripts[name])]) == 1:
            return App(place / simulations[0], "flwr")
        if simulations or any(b"start_server(" in text for text in scripts.values()):
            words = (
                f"-- python {simulations[0]}"
                if simulations
                else '--client "python client.py …" --nodes 2 -- python server.py'
            )
            raise FLTestError(f"{path} holds Flower scripts; run their own command there, as in: fltest audit {words}")
        mains = sorted(scripts, key=lambda name: (not name.startswith(("main", "train", "run")), name))
        below = sorted({file.parent.name for name in _ENTRIES for file in place.glob(f"*/{name}")})
    except (OSError, ValueError, RuntimeError) as error:
        raise FLTestError(f"cannot open {path}: {getattr(error, 'strerror', None) or error}") from None
    hint = f"; did you mean {Path(path, below[0])}?" if below else ""
    raise FLTestError(
        f"{path} holds no app: a Flower app has a pyproject.toml with [tool.flwr.app], an NVFlare job a job.py "
        f"or a meta.json, and a trace for `fltest audit` a trace.json; give a script's own command, "
        f"as in: fltest audit -- python {mains[0] if mains else 'main.py'}{hint}"
    )


def _framework_of(script: Path, *folders: Path) -> str:
    """A job of NVFlare's may run Flower, and a loop may use no more of Flower than its arithmetic."""
    texts = [file.read_bytes() for file in own_imports(script, folders)]
    named = {name for text in texts for name in packages_named(text)}
    if "nvflare" in named:
        return "nvflare"
    return "flwr" if "flwr" in named and any(map(_FLOWER_START.search, texts)) else PLAIN


def framework_of_module(name: str, *folders: Path) -> str:
    """Return the framework of what `python -m name` would run from the first of these folders that has it."""
    for folder in folders:
        for dotted in (f"{name}.__main__", name):
            if file := find_module(dotted, folder, installed=False):
                return _framework_of(file, folder)
    return PLAIN


def _script(folder: Path, command: Command) -> App:
    if not folder.is_dir():
        raise FLTestError(f"a command runs in a folder, and {folder.name} is a file")
    if command.is_module:
        return App(folder / command.target, framework_of_module(command.target, folder, folder / "src"))
    if not (file := folder / command.target).is_file():
        raise FLTestError(f"there is no script {command.target} in {folder}")
    return App(folder / file.name, _framework_of(file, file.parent, folder, folder / "src"))


def _read(entry: Path, shown: str) -> App | None:
    if entry.suffix == ".py":
        if (framework := _framework_of(entry, entry.parent)) == PLAIN:
            raise FLTestError(
                f"{shown} is no Flower app or NVFlare job; run it as: fltest audit -- python {shlex.quote(shown)}"
            )
        return App(entry, framework)
    if entry.name not in _ENTRIES:
        return None
    try:
        text = entry.read_text("utf-8-sig")
        return _flower_app(entry, tomllib.loads(text)) if entry.suffix == ".toml" else _job(entry, json.loads(text))
    except (ValueError, RecursionError) as error:
        raise FLTestError(f"{shown}: {error}") from None


def _table(data: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data.get(key, {}) if isinstance(data, dict) else data
    if not isinstance(data, dict):
        raise ValueError(f"{'.'.join(keys) or 'its content'} must be a table of keys and values")
    return data


def _flower_app(entry: Path, data: Any) -> App | None:
    if not _table(data, "tool", "flwr"):
        return None
    components = [_table(data, "tool", "flwr", "app", "components").get(key) for key in ("serverapp", "clientapp")]
    for key, value in zip(("serverapp", "clientapp"), components, strict=True):
        if not isinstance(value, str) or not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", value):
            raise ValueError(f'[tool.flwr.app.components] needs {key} = "package.module:name"')
    federations = _table(data, "tool", "flwr", "federations")
    nodes = _table(federations, str(federations.get("default", "")), "options").get("num-supernodes")
    nodes = _users_nodes() if nodes is None else nodes
    if nodes is not None and (type(nodes) is not int or nodes < 1):
        raise ValueError(f"num-supernodes must be a whole number of 1 or more, not {nodes!r}")
    run_config = flattened(_table(data, "tool", "flwr", "app", "config"))
    if wrong := [key for key, value in run_config.items() if not isinstance(value, Scalar)]:
        raise ValueError(f"in [tool.flwr.app.config], {wrong[0]} must be a number, a text, true or false")
    return App(entry, "flwr", tuple(map(str, components)), run_config, nodes)


def _users_nodes() -> Any:
    """Flower moves a project's federations into the user's own config, and `flwr run` takes the default one."""
    file = Path(os.environ.get("FLWR_HOME") or Path.home() / ".flwr", "config.toml")
    try:
        connections = _table(tomllib.loads(file.read_text("utf-8-sig")), "superlink") if file.is_file() else {}
        return _table(connections, str(connections.get("default", "")), "options").get("num-supernodes")
    except ValueError as error:
        raise FLTestError(f"{file}: {error}") from None


def _job(entry: Path, meta: Any) -> App:
    deploy_map = _table(_table(meta), "deploy_map")
    if not deploy_map:
        raise ValueError("deploy_map must say which app folder goes to which sites")
    for name, sites in deploy_map.items():
        if not isinstance(sites, list) or not all(isinstance(site, str) for site in sites):
            raise ValueError(f"deploy_map: {name} must have a list of sites")
        if name not in os.listdir(entry.parent) or not any((entry.parent / name).glob("config/config_fed_*")):  # noqa: PTH208
            raise ValueError(f"deploy_map names {name}, and there is no {name}/config/config_fed_… beside it")
    return App(entry, "nvflare", tuple(deploy_map))


def flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as dotted keys, as Flower gives them to an app."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def typed_run_config(app: App, values: Mapping[str, str]) -> dict[str, Scalar]:
    """Each text as the type that the app declares for its key. A value equal to the app's own is still kept."""
    if app.run_config is None:
        return dict(values)
    typed: dict[str, Scalar] = {}
    for key, text in values.items():
        if key not in app.run_config:
            raise FLTestError(f"run_config: the app has no '{key}'; {suggest(key, app.run_config)}")
        typed[key] = _like(app.run_config[key], key, text)
    return typed


def _like(default: Scalar, key: str, text: str) -> Scalar:
    if isinstance(default, str):
        return text
    if isinstance(default, bool):
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        raise FLTestError(f"run_config: {key} must be true or false, not '{text}'")
    for kind in (type(default), float):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(kind(text)):
                return kind(text)
    raise FLTestError(f"run_config: {key} must be a number, not '{shown_value(key, text) or text}'")


def app_files(folder: Path) -> Iterator[Path]:
    """Its files, links and folders in order, without environments, version control and FLTest's own output."""
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        if path.name in _NOT_THE_APPS or re.fullmatch(r"\.\w+_cache", path.name):
            continue
        if is_folder or path.is_symlink() or path.is_file():
            yield path
        if is_folder and not _is_foreign(path):
            yield from app_files(path)


def _is_foreign(folder: Path) -> bool:
    names = {path.name for path in folder.iterdir()}
    is_reports = folder.name == "reports" or any(name.endswith(".junit.xml") for name in names)
    is_results = folder.name == "results" and not names.isdisjoint({"cells", "logs", ".lock"})
    is_output = (is_reports or is_results or names >= {"spec.json", "cell.log"}) and not any(
        name.endswith(".py") for name in names
    )
    return is_output or not names.isdisjoint({"pyvenv.cfg", "conda-meta"})
