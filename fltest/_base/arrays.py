"""Models and examples as plain arrays: what crosses every seam."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fltest._base.mapped import has_same_bytes

Weights = dict[str, np.ndarray]
CHUNK = 2**16  # elements; the arithmetic on so many stays in a core's cache


class Examples(NamedTuple):
    """Inputs (float32 or int64; images are normalised, N×C×H×W), and classes (int64) or targets (float32, N×k)."""

    x: np.ndarray
    y: np.ndarray


def is_float(array: np.ndarray) -> bool:
    """Whether it holds floating-point numbers."""
    return array.dtype.kind == "f"


def float_names(weights: Weights) -> list[str]:
    """The names of the floating-point tensors."""
    return [name for name, array in weights.items() if is_float(array)]


@functools.cache
def _name_of(dtype: Any) -> str:
    """NumPy puts a type's name together anew each time, which takes longer than reading a small tensor."""
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype)


def to_numpy(tensor: Any) -> tuple[np.ndarray, str]:
    """A tensor of any library as an array, and its own type. NumPy has no bfloat16; float32 holds it exactly."""
    is_bfloat16 = "bfloat16" in _name_of(getattr(tensor, "dtype", ""))
    if hasattr(tensor, "detach"):
        tensor = (tensor.float() if is_bfloat16 else tensor).detach().cpu()
    array = np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
    return (array.astype(np.float32), "bfloat16") if is_bfloat16 else (array, _name_of(array.dtype))


def in_kind_of(old: Any, array: np.ndarray) -> Any:
    """Return an array as the kind of value that it replaces: a tensor, an array, bytes, or plain numbers."""
    if hasattr(old, "new_tensor"):
        return old.new_tensor(array)
    if isinstance(old, bytes):
        return array.tobytes()
    return np.array(array, old.dtype) if isinstance(old, np.ndarray) else np.asarray(array).tolist()


def is_positional(weights: Mapping[str, Any]) -> bool:
    """Whether these arrays were a plain list, and so are named by their places."""
    return all(name == str(place) for place, name in enumerate(weights))


def tensor_name(name: str) -> str:
    """Return a tensor's name for a message. One of a plain list has only its place, counted from 0."""
    return f"array {name}" if name.isdecimal() else name


def named_like(weights: Weights, template: Weights) -> Weights:
    """Where a list meets a mapping of as many tensors, their order pairs them."""
    if len(weights) == len(template) and is_positional(weights) != is_positional(template):
        return dict(zip(template, weights.values(), strict=True))
    return weights


def only(weights: Weights, names: Iterable[str]) -> Weights:
    """Those of the tensors."""
    return {name: weights[name] for name in names}


def copied(weights: Mapping[str, Any]) -> Weights:
    """A copy that shares no memory with the original."""
    return {name: np.array(array) for name, array in weights.items()}


def conform(weights: Weights, template: Weights) -> Weights:
    """Cast to the model's own types. Frameworks return counters as floats, 0.9999… for 1, so round."""
    conformed = {}
    with np.errstate(all="ignore"):
        for name, like in template.items():
            array = np.asarray(weights[name])
            if is_float(array) and not is_float(like):
                array = np.rint(array)
            conformed[name] = np.asarray(array, like.dtype)
    return conformed


def layout_problem(weights: Weights, template: Weights) -> tuple[str, str] | None:
    """The first tensor whose name or shape is not the model's, and what is wrong with it."""
    for name, like in template.items():
        if name not in weights:
            return name, f"{tensor_name(name)} is missing"
        if weights[name].shape != like.shape:
            return name, f"{tensor_name(name)} has shape {weights[name].shape}, not {like.shape}"
    extra = next((name for name in weights if name not in template), None)
    return None if extra is None else (extra, f"{tensor_name(extra)} is no tensor of the model")


def digest(weights: Weights) -> str:
    """A short hash of the names and every bit of the values."""
    hasher = hashlib.blake2b(digest_size=8)
    for name in sorted(weights):
        hasher.update(name.encode())
        hasher.update(np.ascontiguousarray(weights[name]).data)
    return hasher.hexdigest()


def is_same(first: Weights, second: Weights) -> bool:
    """Whether two models have the same names, and the same bits under each."""
    pairs = ((np.ascontiguousarray(first[name]), np.ascontiguousarray(second[name])) for name in first)
    return first.keys() == second.keys() and all(has_same_bytes(*pair) for pair in pairs)


def flatten(weights: Weights, names: Iterable[str]) -> np.ndarray:
    """The tensors named, as one float64 vector."""
    return np.concatenate([np.ravel(weights[name]) for name in names], dtype=np.float64)


def in_chunks(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the same run of elements of arrays of one size, so that arithmetic on them takes little memory."""
    rows = [np.ravel(array) for array in arrays]
    return (tuple(row[start : start + CHUNK] for row in rows) for start in range(0, rows[0].size, CHUNK))


def update_of(trained: np.ndarray, received: np.ndarray) -> np.ndarray:
    """trained − received, in float64. An infinity that stays as it is, such as a mask's, is no update."""
    with np.errstate(all="ignore"):
        return np.where(trained == received, 0.0, np.subtract(trained, received, dtype=np.float64))


def update_norm(trained: Weights, received: Weights, names: Iterable[str]) -> float:
    """The L2 norm of the update, over the tensors named. Infinite, and never NaN, if a value is not finite."""
    pairs = [(trained[name], received[name]) for name in names]

    def steps() -> Iterator[np.ndarray]:
        return (update_of(*parts) for pair in pairs for parts in in_chunks(*pair))

    with np.errstate(all="ignore"):
        norm = math.sqrt(sum(float(step @ step) for step in steps()))
        if not math.isfinite(norm):  # the squares may have overflowed
            norm = math.hypot(*(np.hypot.reduce(step, initial=0.0) for step in steps()))
    return math.inf if math.isnan(norm) else norm


def is_finite(weights: Weights) -> bool:
    """Whether every value is."""
    return all(np.isfinite(array).all() for array in weights.values())


def is_close(first: Weights, second: Weights) -> bool:
    """Whether two results differ by no more than another order of summation explains, with a wide margin."""

    def agree(one: np.ndarray, other: np.ndarray) -> bool:
        share = 1e-2 if one.itemsize == 2 else 1e-4
        limit = share * np.abs(one[np.isfinite(one)]).max(initial=0) + 1e-12 if is_float(one) else 0
        return np.allclose(one, other, rtol=0, atol=limit, equal_nan=True)

    return not layout_problem(first, second) and all(agree(array, second[name]) for name, array in first.items())


def sorted_values(weights: Weights) -> Weights:
    """Return each tensor's values in order, so that two lists of the same things are equal."""
    return {name: np.sort(array, axis=None) for name, array in weights.items()}


def map_floats(weights: Weights, change: Callable[[str, np.ndarray], np.ndarray]) -> Weights:
    """Change the floating-point tensors, keeping their types; integer buffers pass through."""
    return {
        name: np.asarray(change(name, array), array.dtype) if is_float(array) else array
        for name, array in weights.items()
    }


def scale_update(trained: Weights, received: Weights, factor: float) -> Weights:
    """The model whose update is `factor` times as long."""

    def scaled(name: str, array: np.ndarray) -> np.ndarray:
        before = received[name]
        with np.errstate(all="ignore"):
            return np.where(array == before, before, before + factor * (array - before)) if factor else before

    return map_floats(trained, scaled)


def add_noise(weights: Weights, sigma: float, rng: "np.random.Generator") -> Weights:
    """The model with Gaussian noise on its floating-point tensors."""
    return map_floats(weights, lambda _, array: array + rng.normal(0, sigma, array.shape))
