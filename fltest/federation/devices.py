"""Under `device: cpu`, noticing whoever reaches for CUDA, also on a machine that has none."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from fltest._base.errors import FLTestError
from fltest.federation.status import CellStatus

# The parts of torch that ask because their caller wants a device.
_ON_BEHALF = ("torch.cuda.", "torch.serialization.", "torch.nn.parallel.", "torch.random.")


def watch_cuda(status: CellStatus, *, probe: bool) -> None:
    """From now on, this process fails where CUDA would be initialised. With `probe`, one device seems to be there."""

    def refuse() -> None:
        message = f"CUDA was initialised although the device is cpu, at {_caller()}"
        status.add_device_use(message)  # first, since a framework may catch the error and carry on
        raise FLTestError(message)

    _replace("_lazy_init", refuse)  # every move of a tensor there, and every question about a card, goes through it
    if probe:
        _replace("is_available", _for_others(torch.cuda.is_available, True))
        _replace("device_count", _for_others(torch.cuda.device_count, 1))


def _replace(name: str, function: Callable[[], Any]) -> None:
    """Also in the modules of torch.cuda that have imported it by name."""
    original = getattr(torch.cuda, name)
    for module_name, module in list(sys.modules.items()):
        if f"{module_name}.".startswith("torch.cuda.") and vars(module).get(name) is original:
            setattr(module, name, function)


def _package(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."


def _for_others(real: Callable[[], Any], pretended: Any) -> Callable[[], Any]:
    """The rest of torch gets the truth: its optimizers, for one, ask the driver next."""

    def answer() -> Any:
        asker = _package(sys._getframe(1))
        return real() if asker.startswith("torch.") and not asker.startswith(_ON_BEHALF) else pretended

    return answer


def _caller() -> str:
    """The innermost line outside torch and the standard library, by its path within its package."""
    frame = sys._getframe(2)
    while frame.f_back and _package(frame).partition(".")[0] in {"torch", *sys.stdlib_module_names}:
        frame = frame.f_back
    file = Path(frame.f_code.co_filename)
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    return f"{file.relative_to(root)}, line {frame.f_lineno}"
