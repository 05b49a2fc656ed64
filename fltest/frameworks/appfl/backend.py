"""The `appfl` backend: its agents, its synchronous scheduler and its simulation driver."""

import gc
import logging
from functools import cached_property
from typing import Any

import torch
from appfl.agent import ClientAgent, ServerAgent
from appfl.algorithm import trainer as trainers
from appfl.algorithm.aggregator import BaseAggregator
from appfl.vsim import ClientProfile, SyncSimDriver
from omegaconf import OmegaConf

from fltest._base.arrays import Weights
from fltest._base.seeds import derive_seed
from fltest.config.spec import per_round
from fltest.federation.facade import Federation
from fltest.frameworks.appfl.catalog import aggregator_for
from fltest.frameworks.modules import arrays_of, client_of, local_optimizer, module_of, tensors_of
from fltest.frameworks.support import in_reply_order
from fltest.tasks.task import Batches

gc.freeze()  # APPFL collects several times in each call, and would search all that torch has imported


class _Trainer(trainers.BaseTrainer):
    """FLTest's client."""

    def load_parameters(self, params: Any) -> None:
        self.received = params

    def train(self, **kwargs: Any) -> None:
        configs, cell = self.train_configs, self.federation._cell
        settings = {
            "lr": configs.optim_args.lr,
            "epochs": configs.num_local_epochs,
            "batch_size": configs.train_batch_size,
            "proximal_mu": configs.mu,
        }
        client = client_of(self.federation, int(self.client_id), self._train_as_appfl)
        self.sent, count = client.fit(arrays_of(self.received), cell.open_round(), settings)
        self.server.set_sample_size(self.client_id, count)

    def get_parameters(self) -> Any:
        sent, self.sent, self.received = self.sent, {}, None
        # The driver orders replies by their simulated time, so all take the same.
        return tensors_of(sent, self.federation._cell), {"current_local_steps": 1}

    def _train_as_appfl(self, batches: Batches, loss: Any) -> Weights:
        self._own.train_dataloader, self._own.loss_fn = batches, loss
        self._own.load_parameters(self.received)
        self._own.train()
        return arrays_of(self._own.model.state_dict())

    @cached_property
    def _own(self) -> Any:
        kind = trainers.FedProxTrainer if self.train_configs.mu else trainers.VanillaTrainer
        with torch.random.fork_rng(devices=[]):  # building a model seeds the generator that dropout is about to use
            model = module_of(self.federation._cell)
        return kind(model, None, lambda *_: 0.0, [None], None, self.train_configs, self.logger)


class _Client(ClientAgent):
    def __init__(self, server: "_Server", index: int) -> None:
        self._server = server
        super().__init__(OmegaConf.merge(server.get_client_configs(), {"client_id": str(index)}))

    def _load_trainer(self) -> None:
        self.trainer = _Trainer(
            train_configs=self.client_agent_config.train_configs,
            logger=self.logger,
            client_id=self.get_id(),
            federation=self._server.federation,
            server=self._server,
        )


class _Supplied(BaseAggregator):
    """FLTest's formula."""

    def __init__(self, federation: Federation) -> None:
        self._federation, self._model = federation, federation.initial_weights()

    def get_parameters(self, **kwargs: Any) -> Any:
        return tensors_of(self._model, self._federation._cell)

    def aggregate(self, local_models: dict[str, Any], **kwargs: Any) -> Any:
        replies = [(arrays_of(model), self.client_sample_size[client]) for client, model in local_models.items()]
        self._model = self._federation.aggregate(replies)
        return self.get_parameters()


class _Server(ServerAgent):
    def __init__(self, federation: Federation) -> None:
        self.federation, spec = federation, federation.spec
        own = aggregator_for(federation._cell.strategy)
        server = {"num_clients": spec.num_clients, "num_global_epochs": spec.num_rounds, "scheduler": "SyncScheduler"}
        server |= {"aggregator": own[0], "aggregator_kwargs": own[1]} if own else {}
        super().__init__(OmegaConf.create({"server_configs": server, "client_configs": _client_configs(federation)}))
        if not own:
            self.aggregator = self.scheduler.aggregator = _Supplied(federation)

    def _load_model(self) -> None:
        self.model = module_of(self.federation._cell)


def _client_configs(federation: Federation) -> dict[str, Any]:
    settings, (optimizer, arguments) = federation.settings(), local_optimizer(federation.spec)
    training = {
        "mode": "epoch",
        "device": federation.spec.device,
        "optim": optimizer,
        "optim_args": {"lr": settings["lr"], **arguments},
        "num_local_epochs": settings["epochs"],
        "train_batch_size": settings["batch_size"],
        "mu": federation._cell.strategy.told()["proximal_mu"],
        "logging_output_dirname": "",
    }
    return {"train_configs": training}


class _Driver(SyncSimDriver):
    def _select_participants(self) -> list[str]:
        sampled = list(map(int, super()._select_participants()))
        return list(map(str, in_reply_order(self.server.federation._cell, sampled)))

    def _aggregate_round(self, accepted: list[Any]) -> None:
        super()._aggregate_round(accepted)
        self.server.federation.on_round(arrays_of(self.server.get_parameters(serial_run=True)))


def run(federation: Federation) -> None:
    """Train the cell."""
    spec, server = federation.spec, _Server(federation)
    clients = [_Client(server, index) for index in range(spec.num_clients)]
    _Driver(
        server,
        clients,
        {client.get_id(): ClientProfile() for client in clients},
        per_round(spec),
        logging.getLogger(__name__),
        seed=derive_seed(spec.seed, "sampler"),
        base_step_time=1.0,
        target_rounds=spec.num_rounds,
    ).run()
