"""Resizing images."""

import numpy as np
from PIL import Image


def resized(x: np.ndarray, side: int | str) -> np.ndarray:
    """N×C×H×W images as squares of that side, unless it is "native"."""
    if isinstance(side, str) or x.shape[2:] == (side, side):
        return x
    planes = [
        Image.fromarray(plane).resize((side, side), Image.Resampling.BILINEAR) for plane in x.reshape(-1, *x.shape[2:])
    ]
    return np.stack([np.asarray(plane) for plane in planes]).reshape(*x.shape[:2], side, side)
