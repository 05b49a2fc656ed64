"""The spec's device, set up so that its arithmetic repeats."""

import warnings
from typing import Any

import torch

from fltest._base.errors import FLTestError

_UNREPEATABLE: set[str] = set()  # operations, as torch names them


def usable_device(name: str) -> torch.device:
    """Or an error that says what to write instead."""
    # torch.mps.is_available came after the oldest torch that is allowed.
    if name != "cpu" and not (torch.backends.mps if name == "mps" else torch.cuda).is_available():
        raise FLTestError(f"device: {name} is not available to PyTorch on this machine; use `device: cpu`")
    if name == "cuda" and not torch.are_deterministic_algorithms_enabled():
        make_repeatable()
    return torch.device(name)


def make_repeatable() -> None:
    """Deterministic algorithms on, and TF32 off. An operation that has no such algorithm still runs, and is noted."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    show = warnings.showwarning

    def note(message: Warning | str, *place: Any) -> None:
        operation, found, _ = str(message).partition(" does not have a deterministic implementation")
        if found:
            _UNREPEATABLE.add(operation)
        show(message, *place)

    warnings.showwarning = note  # type: ignore[assignment]


def arithmetic_warnings() -> list[str]:
    """Where that has not held, as a user's code or a framework may change it."""
    try:
        has_tf32 = torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32
    except RuntimeError:  # torch refuses to say once its newer switches disagree with these
        has_tf32 = True
    is_free = not torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.benchmark
    return [
        *(["TF32 was switched on, so products are rounded to 10 bits"] if has_tf32 else []),
        *(["deterministic algorithms were switched off, so this run may not repeat"] if is_free else []),
        *(f"{name} has no deterministic algorithm, so this run may not repeat" for name in sorted(_UNREPEATABLE)),
    ]
