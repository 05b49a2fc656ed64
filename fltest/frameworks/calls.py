"""Objects of a framework, described once for its adapter to build and for a reproducer to spell out."""

import pkgutil
from typing import Any


class Name:
    """What stands at a dotted path."""

    def __init__(self, path: str) -> None:
        self.path = path

    def build(self) -> Any:
        """The object."""
        return pkgutil.resolve_name(self.path)

    def imports(self) -> list[str]:
        """The lines that its source needs."""
        return ["from {} import {}".format(*self.path.rsplit(".", 1))]

    def __repr__(self) -> str:
        return self.path.rpartition(".")[2]


class Call(Name):
    """What a call of it returns. Arguments may be names and calls too."""

    def __init__(self, path: str, /, *arguments: Any, **keywords: Any) -> None:
        super().__init__(path)
        self._arguments, self._keywords = arguments, keywords

    def build(self) -> Any:
        def built(value: Any) -> Any:
            return value.build() if isinstance(value, Name) else value

        return super().build()(*map(built, self._arguments), **{key: built(one) for key, one in self._keywords.items()})

    def imports(self) -> list[str]:
        inner = [value for value in (*self._arguments, *self._keywords.values()) if isinstance(value, Name)]
        return [*super().imports(), *(line for value in inner for line in value.imports())]

    def __repr__(self) -> str:
        given = [*map(repr, self._arguments), *(f"{key}={value!r}" for key, value in self._keywords.items())]
        return f"{super().__repr__()}({', '.join(given)})"
