"""The built-in models, and the user's."""

import math
from pathlib import Path

import torch
from torch import nn

from fltest._base import usercode
from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_seed
from fltest.config.spec import RunSpec
from fltest.data.catalog import is_hub
from fltest.tasks.hub_models import HubModel, with_adapters


def build_model(spec: RunSpec, input_shape: tuple[int, ...], folder: Path = Path()) -> nn.Module:
    """The model with its initial weights, which depend on the seed alone. A hub model's files lie in `folder`."""
    torch.default_generator.manual_seed(derive_seed(spec.seed, "initial weights"))
    model = HubModel(spec, folder, input_shape) if is_hub(spec.model_name) else _plain_model(spec, input_shape)
    return with_adapters(model, spec.lora) if spec.lora else model


def _plain_model(spec: RunSpec, input_shape: tuple[int, ...]) -> nn.Module:
    channels, classes = spec.channels, spec.num_classes
    match spec.model_name:
        case "MLP":
            hidden = nn.Linear(math.prod(input_shape), 128)
            return _named(flatten=nn.Flatten(), fc1=hidden, relu=nn.ReLU(), fc2=nn.Linear(128, classes))
        case "LeNet" | "LeNetBN":
            return _lenet(input_shape, classes, batch_norm=spec.model_name == "LeNetBN")
        case "ConvNet":
            return _convnet(input_shape, classes)
        case "ResNet18":
            return _resnet18(channels, classes)
    model = usercode.load_function(spec.model_name, spec.base_dir, "channels", "classes")(channels, classes)
    if not isinstance(model, nn.Module):
        raise FLTestError(f"{spec.model_name} returned {type(model).__name__}, not a torch.nn.Module")
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with torch.no_grad():  # lazy modules take their shapes from the first input
            model.eval()(torch.zeros(2, *input_shape, dtype=input_type(model)))
    return model


def input_type(model: nn.Module) -> torch.dtype:
    """The type of all the model's parameters, or float32 if they differ."""
    types = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    return types.pop() if len(types) == 1 else torch.float32


def _named(**layers: nn.Module) -> nn.Module:
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def _lenet(input_shape: tuple[int, ...], classes: int, *, batch_norm: bool) -> nn.Module:
    channels, *sides = input_shape
    if min(sides) < 16:
        raise FLTestError(f"LeNet needs images of 16×16 or more, and these are {sides[0]}×{sides[1]}; raise image_size")
    layers: dict[str, nn.Module] = {}
    for stage, (before, after) in enumerate([(channels, 6), (6, 16)], start=1):
        layers[f"conv{stage}"] = nn.Conv2d(before, after, 5)
        if batch_norm:
            layers[f"bn{stage}"] = nn.BatchNorm2d(after)
        layers |= {f"relu{stage}": nn.ReLU(), f"pool{stage}": nn.AvgPool2d(2)}
    return _named(
        **layers,
        flatten=nn.Flatten(),
        fc1=nn.Linear(16 * math.prod(((side - 4) // 2 - 4) // 2 for side in sides), 120),
        relu3=nn.ReLU(),
        fc2=nn.Linear(120, 84),
        relu4=nn.ReLU(),
        fc3=nn.Linear(84, classes),
    )


def _convnet(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    channels, *sides = input_shape
    layers: dict[str, nn.Module] = {}
    for stage, (before, stride) in enumerate([(channels, 2), (12, 2), (12, 1), (12, 1)], start=1):
        layers[f"conv{stage}"] = nn.Conv2d(before, 12, 5, stride=stride, padding=2)
        layers[f"sigmoid{stage}"] = nn.Sigmoid()
    return _named(
        **layers, flatten=nn.Flatten(), fc=nn.Linear(12 * math.prod(math.ceil(side / 4) for side in sides), classes)
    )


def _resnet18(channels: int, classes: int) -> nn.Module:
    import torchvision  # two seconds, so only for this model

    model = torchvision.models.resnet18(num_classes=classes)
    if channels != 3:
        model.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    return model
