"""The part of a reproducer that drives NVFlare's aggregation, with no server and no site."""

from fltest.config.spec import RunSpec
from fltest.frameworks.drivers import Code, Driver, call, implementation_call
from fltest.frameworks.nvflare.catalog import server_optimizer
from fltest.tasks.synthetic import Scenario

_AVERAGING = Driver(
    [
        "from nvflare.app_common.abstract.fl_model import FLModel",
        "from nvflare.app_common.utils.fl_model_utils import FLModelUtils",
    ],
    """\
def aggregate(model, rounds):
    model = FLModel(params=dict(model))
BEFORE    for number, replies in enumerate(rounds):
        results = []
        for client, (count, sent) in replies.items():
            meta = {"NUM_STEPS_CURRENT_ROUND": count, "client_name": f"site-{client + 1}"}
            results.append(FLModel(params=sent, current_round=number, meta=meta))
AGGREGATE
    return model.params
""",
)
_OWN = "        model = FLModelUtils.update_model(model, FedAvg.aggregate_fn(results))"
_USERS = """\
        aggregator.reset_stats()
        for result in results:
            aggregator.accept_model(result)
        model = FLModelUtils.update_model(model, aggregator.aggregate_model())"""
_FEDOPT = Driver(
    [
        "import torch",
        "from nvflare.apis.dxo import DXO, DataKind",
        "from nvflare.apis.fl_context import FLContext",
        "from nvflare.app_common.abstract.model import make_model_learnable",
        "from nvflare.app_common.aggregators.weighted_aggregation_helper import WeightedAggregationHelper",
        "from nvflare.app_common.app_constant import AppConstants",
        "from nvflare.app_opt.pt.fedopt import PTFedOptModelShareableGenerator",
        "from nvflare.client.utils import numerical_params_diff",
    ],
    """\
def tensors(model):
    return {name: torch.tensor(array) for name, array in model.items()}


def aggregate(model, rounds):
    server, context = PTFedOptModelShareableGenerator(ARGUMENTS, device="cpu"), FLContext()
    server.model, own = torch.nn.Module(), tensors(model)
    for name, first in PARAMETERS.items():  # each name of a parameter, and the first one that it goes by
        server.model._parameters[name] = server.model._parameters.get(first, torch.nn.Parameter(own[first]))
    server.optimizer = OPTIMIZER
    for number, replies in enumerate(rounds):
        mean = WeightedAggregationHelper()
        for client, (count, sent) in replies.items():
            difference = numerical_params_diff(tensors(model), tensors(sent))  # as a site does
            mean.add({name: tensor.numpy() for name, tensor in difference.items()}, float(count), client, number)
        context.set_prop(AppConstants.GLOBAL_MODEL, make_model_learnable(model, {}), private=True, sticky=False)
        result = server.shareable_to_learnable(DXO(DataKind.WEIGHT_DIFF, mean.get_result()).to_shareable(), context)
        model = {name: np.array(array) for name, array in result["weights"].items()}
    return model
""",
)


def driver(spec: RunSpec, scenario: Scenario) -> Driver:
    """For FedOpt, the FedAvg controller's mean, or a user's aggregator."""
    if optimizer := server_optimizer(spec):
        built = call(optimizer["path"], Code("server.model.parameters()"), **optimizer["args"])
        parameters = {name: scenario.tied_to[name] for name in scenario.layout.trainable}
        function = _FEDOPT.function.replace("ARGUMENTS", repr({"path": optimizer["path"]})).replace("OPTIMIZER", built)
        return _FEDOPT._replace(function=function.replace("PARAMETERS", repr(parameters)))
    if not spec.implementation:
        lines, before, aggregate = ["from nvflare.app_common.workflows.fedavg import FedAvg"], "", _OWN
    else:
        lines, built = implementation_call(spec, {})
        before, aggregate = f"    aggregator = {built}\n", _USERS
    function = _AVERAGING.function.replace("AGGREGATE", aggregate).replace("BEFORE", before)
    return Driver([*_AVERAGING.imports, *lines], function)
