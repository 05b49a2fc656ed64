"""Reading a program's tensors without disturbing it, also inside `torch.func`'s transforms."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._C import _functorch

from fltest._base.arrays import to_numpy
from fltest.checks._observation import sample_places


@contextmanager
def unseen() -> Iterator[None]:
    """Keep FLTest's own operations from the transforms, and from its own hooks."""
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        yield


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the dense tensors in nested lists, tuples and mappings."""
    if isinstance(value, torch.Tensor):
        return [value] if value.layout == torch.strided and not value.is_nested else []
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def is_readable(tensor: Any) -> bool:
    """Whether it is a tensor that holds floating-point numbers now."""
    is_dense = torch.is_tensor(tensor) and tensor.layout == torch.strided and not tensor.is_meta
    return is_dense and not torch.nn.parameter.is_lazy(tensor) and tensor.is_floating_point() and tensor.numel() > 0


def float_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return a module's floating-point parameters and buffers themselves."""
    with unseen():
        return {name: one for name, one in module.state_dict(keep_vars=True).items() if is_readable(one)}


def _plain(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Return the tensor inside a transform's wrappers, and how many dimensions `vmap` has added at its front."""
    added = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        added += [_functorch.maybe_get_bdim(tensor)] if _functorch.is_batchedtensor(tensor) else []
        tensor = _functorch.get_unwrapped(tensor)
    return (tensor.movedim(added[-1], 0) if added else tensor).detach(), len(added)


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor's values, which may share its memory. Under `vmap`, each example is a row."""
    with unseen():
        plain, added = _plain(tensor)
        is_batch_of_one = added and plain.ndim > 1 and plain.shape[1] == 1
        return to_numpy(plain.squeeze(1) if is_batch_of_one else plain)[0]


def sample_of(tensor: torch.Tensor) -> np.ndarray:
    """Return the sample of a parameter or a gradient. Under `vmap`, the examples' gradients are added up."""
    with unseen():
        plain, added = _plain(tensor)
        flat = (plain.to_dense() if plain.is_sparse else plain).reshape(*plain.shape[:added], -1)
        chosen = to_numpy(flat[..., torch.from_numpy(sample_places(flat.shape[-1]))])[0]
    return chosen.astype(np.float64).sum(axis=tuple(range(added)))


def mark_of(array: np.ndarray) -> int:
    """Return a hash of an array's content, whatever its shape."""
    return hash(array.tobytes())
