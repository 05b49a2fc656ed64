"""Writes my_data.npz: three noisy clusters of eight features."""

from pathlib import Path

import numpy as np

rng = np.random.default_rng(0)
y = rng.integers(3, size=800)
x = (rng.normal(size=(3, 8))[y] + rng.normal(size=(800, 8))).astype(np.float32)
np.savez_compressed(
    Path(__file__).with_name("my_data.npz"), x_train=x[:600], y_train=y[:600], x_test=x[600:], y_test=y[600:]
)
