"""A config file as plain data, with every scalar left as text for the schema to read."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from fltest._base.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 30
# What an editor does not show, and YAML's own message does not name.
_UNSEEN_CAUSES = {"\n\t": "indent with spaces, not tabs", "\xa0": "replace its no-break spaces with plain ones"}


class _TextLoader(yaml.CSafeLoader):
    """YAML's own guesses lose input: `name: 1.10` would be 1.1, `seed: 010` 8 and `name: no` False."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|Null|NULL|)$"), [*"~nN", ""])


def read_yaml(path: Path) -> tuple[dict[str, Any], list[str]]:
    """The file's mapping, and a problem for each duplicate key."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(path, f"cannot read it: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(path, "a config may hold 1 MB at most")
    data, duplicates = _parse(path, content)
    if not data:
        raise ConfigError(path, "the file is empty; `fltest init` writes one to start from")
    if not isinstance(data, dict):
        raise ConfigError(path, "a config is made of `key: value` lines")
    return data, duplicates


def read_yaml_value(text: str, source: str) -> Any:
    """A value as it is typed after a flag. `source` names the flag in messages."""
    value, duplicates = _parse(source, text.encode(errors="replace"))
    if duplicates:
        raise ConfigError(source, *duplicates)
    return value


def _parse(path: Path | str, content: bytes) -> tuple[Any, list[str]]:
    try:
        _refuse_blow_up(path, content)
        duplicates = _duplicate_keys(yaml.compose(content, _TextLoader), set())
        data = yaml.load(content, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        start = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        fixes = "".join(f"; {fix}" for mark, fix in _UNSEEN_CAUSES.items() if mark.encode() in content)
        raise ConfigError(path, f"{line}not valid YAML: {error.problem}{start}{fixes}") from None
    except (yaml.YAMLError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(path, f"not YAML in UTF-8 or UTF-16: {reason}") from None
    return data, duplicates


def _refuse_blow_up(path: Path | str, content: bytes) -> None:
    """Counts the values that the aliases would expand to, without expanding them."""
    total = 0
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, _TextLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if total > MAX_VALUES:
            raise ConfigError(path, f"with its aliases expanded it holds over {MAX_VALUES:,} values")
        if len(open_collections) > MAX_DEPTH:
            raise ConfigError(path, f"it nests deeper than {MAX_DEPTH} levels")


def _duplicate_keys(node: yaml.Node | None, visited: set[int]) -> list[str]:
    if not isinstance(node, yaml.CollectionNode) or id(node) in visited:
        return []
    visited.add(id(node))
    problems, children = [], node.value
    if isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines and name != "<<":
                problems.append(f"line {line}: {name}: already set on line {lines[name]}; keep one")
            lines[name] = line
        children = [value for _, value in node.value]
    return problems + [problem for child in children for problem in _duplicate_keys(child, visited)]
