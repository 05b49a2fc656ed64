"""The part of a reproducer that makes a torch module of its arrays, for a framework that federates modules."""

from fltest.config.spec import RunSpec
from fltest.tasks.synthetic import Scenario

_SOURCE = """\
PARAMETERS = {parameters!r}  # each name of a parameter, and the first one that it goes by


def tensors(model):
    return {{name: torch.tensor(array){cast} for name, array in model.items() if "/" not in name}}


def module_of(model):
    root, parameters = torch.nn.Module(), {{}}
    for name, tensor in tensors(model).items():
        owner, (*path, last) = root, name.split(".")
        for part in path:
            owner = owner._modules.setdefault(part, torch.nn.Module())
        if name in PARAMETERS:
            owner.register_parameter(last, parameters.setdefault(PARAMETERS[name], torch.nn.Parameter(tensor)))
        else:
            owner.register_buffer(last, tensor)
    return root


def arrays(state):
    return {{name: tensor.detach().double().numpy() for name, tensor in state.items()}}


"""


def module_source(spec: RunSpec, scenario: Scenario) -> str:
    """Defines `tensors(model)`, `module_of(model)` and `arrays(state)`."""
    parameters = {name: scenario.tied_to[name] for name in scenario.layout.trainable if name not in spec.local_tensors}
    halves = [name for name, dtype in scenario.layout.dtypes.items() if dtype == "bfloat16"]
    return _SOURCE.format(
        parameters=parameters, cast=f".to(torch.bfloat16 if name in {halves!r} else None)" * bool(halves)
    )
