"""Objects as JSON and arrays, and back. Unlike a pickle, such a file cannot make its reader run code.

It can hold no function, and can name no class but those that the reader lists. An object that several others share is
stored once, and comes back shared.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class Encoder:
    """`given` are objects that the reader has already, such as the cell's spec. Only their names are stored."""

    def __init__(self, classes: Mapping[str, type], given: Mapping[str, object]) -> None:
        self._names = {kind: name for name, kind in classes.items()}
        self._given = given
        self._seen: dict[int, tuple[int, object]] = {}  # the object is held, so that its id is not used again
        self.arrays: list[np.ndarray] = []

    def encode(self, value: Any) -> Any:
        """Return what JSON can hold. Raises TypeError for an object of any other class."""
        if value is None or type(value) in (bool, int, float) or isinstance(value, str):
            return value
        for name, one in self._given.items():
            if type(value) is type(one) and value == one:
                return ["given", name]
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        content = self._content(value)
        self._seen[id(value)] = len(self._seen), value
        return content

    def _content(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            self.arrays.append(np.asarray(value, order="C"))
            return ["array" if isinstance(value, np.ndarray) else "scalar", len(self.arrays) - 1]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, list(map(self.encode, value))]
        if kind is dict:
            return ["dict", [[self.encode(key), self.encode(one)] for key, one in value.items()]]
        if kind is deque:
            return ["deque", list(map(self.encode, value)), value.maxlen]
        if kind is np.random.Generator and isinstance(value.bit_generator, np.random.PCG64):
            return ["generator", value.bit_generator.state]
        if kind in self._names and isinstance(value, tuple):
            return ["named tuple", self._names[kind], list(map(self.encode, value))]
        if kind in self._names:
            return ["object", self._names[kind], self.encode(value.__getstate__())]
        raise TypeError(f"it would have to hold a {kind.__name__}")


class Decoder:
    """Is given the encoder's `classes` and `given`, and a function that returns each of its arrays."""

    def __init__(self, classes: Mapping[str, type], given: Mapping[str, object], array: Callable[[int], np.ndarray]):
        self._classes, self._given, self._array = classes, given, array
        self._made: list[Any] = []

    def decode(self, data: Any) -> Any:
        """Return the value that was encoded."""
        match data:
            case ["given", name]:
                return self._given[name]
            case ["again", number]:
                return self._made[number]
            case list():
                value = self._value(data)
                self._made.append(value)
                return value
        return data

    def _value(self, data: list[Any]) -> Any:
        match data:
            case ["array" | "scalar" as kind, number]:
                return self._array(number) if kind == "array" else self._array(number)[()]
            case ["dict", pairs]:
                return {self.decode(key): self.decode(one) for key, one in pairs}
            case ["deque", items, length]:
                return deque(map(self.decode, items), length)
            case ["generator", state]:
                generator = np.random.default_rng()
                generator.bit_generator.state = state
                return generator
            case ["named tuple", name, items]:
                return tuple.__new__(self._classes[name], map(self.decode, items))
            case ["object", name, state]:
                made: Any = object.__new__(self._classes[name])
                state = self.decode(state)
                made.__setstate__(state) if hasattr(made, "__setstate__") else vars(made).update(state or {})
                return made
        return _COLLECTIONS[data[0]](map(self.decode, data[1]))
