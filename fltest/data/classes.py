"""Whether labels with fractions are amounts, or may be the codes of classes."""

import numpy as np

from fltest._base.errors import FLTestError

FEW_CLASSES = 20


def may_be_codes(labels: np.ndarray) -> bool:
    """Codes, such as 401.9, repeat often, and are either few or far apart. Rounded amounts are many and close."""
    values, counts = np.unique(labels, return_counts=True)
    if len(values) <= FEW_CLASSES and counts.mean() >= 5:
        return True
    return bool(len(values) > 1 and np.median(counts) >= 3 and np.median(np.diff(values)) > 1)


def task_is_needed(what: str) -> FLTestError:
    """Return the error that asks for `task`. `what` describes the labels."""
    return FLTestError(f"{what}, which may be amounts or classes; write `task: regression` or `task: classification`")
