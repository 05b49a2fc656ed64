"""Hashes, and the random streams derived from them. Both are the same on every machine."""

import hashlib
import json

import numpy as np


def stable_hash(value: object) -> str:
    """Sixteen hex digits for anything that JSON can hold."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def derive_seed(seed: int, purpose: str, *place: int | str) -> int:
    """The seed of one purpose, at one place such as a client and a round."""
    return int(stable_hash([seed, purpose, *place]), 16) >> 1


def derive_rng(seed: int, purpose: str, *place: int | str) -> "np.random.Generator":
    """A generator with that seed."""
    return np.random.default_rng(derive_seed(seed, purpose, *place))
