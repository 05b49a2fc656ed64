"""Writing arrays as Python source, for a reproducer."""

import numpy as np

from fltest._base.arrays import Weights


def is_uniform(array: np.ndarray) -> bool:
    """Whether it is large, and can be written as one number."""
    return array.size > 4 and bool((array == array.flat[0]).all())


def literal(array: np.ndarray, tolerance: float = 0.0) -> str:
    """Return source for the array, with `nan` and `inf` as names. Digits far below the tolerance are left out."""
    array = np.asarray(array)

    def text(values: np.ndarray) -> str:
        if values.ndim:
            return f"[{', '.join(map(text, values))}]"
        digits = (f"{values:.{count}g}" for count in range(1, 17) if tolerance)
        return next((short for short in digits if abs(float(short) - values) <= tolerance / 100), str(values))

    dtype = f'"{array.dtype.name}"'
    if is_uniform(array):
        return f"np.full({array.shape}, {text(array.flat[0])}, {dtype})"
    return f"np.array({text(array)}, {dtype})" if array.size else f"np.zeros({array.shape}, {dtype})"


def model_literal(model: Weights, tolerance: float = 0.0) -> str:
    """Return source for a whole model."""
    return "{" + ", ".join(f"{name!r}: {literal(array, tolerance)}" for name, array in model.items()) + "}"
