"""Which training examples each shard holds."""

import numpy as np

from fltest._base.errors import FLTestError
from fltest._base.seeds import derive_rng
from fltest.config.spec import RunSpec


def partition(labels: np.ndarray, spec: RunSpec, sites: np.ndarray | None = None) -> list[np.ndarray]:
    """The example indices of the shards that train. They do not depend on how many those are."""
    rng = derive_rng(spec.partition_seed, "partition")
    order = rng.permutation(len(labels))
    shards = spec.dataset_partitions
    if spec.data_distribution == "natural" and sites is not None:
        return _shards(order, sites[order], spec.num_clients)
    if shards > len(labels):
        raise FLTestError(
            f"dataset_partitions ({shards}) leaves clients empty: {spec.dataset} has {len(labels)} examples"
        )
    if spec.data_distribution == "iid":
        owners = np.arange(len(labels)) % shards
    elif spec.data_distribution == "quantity":
        shares = rng.dirichlet(np.full(shards, spec.dirichlet_alpha))
        owners = np.repeat(np.arange(shards), 1 + rng.multinomial(len(labels) - shards, shares))
    else:
        owners = np.full(len(labels), -1)
        for label, shares in enumerate(_class_shares(spec, rng)):
            places = np.flatnonzero(labels[order] == label)
            if shares.any():
                ends = np.rint(np.cumsum(shares / shares.sum()) * len(places)).astype(int)
                owners[places] = np.repeat(np.arange(shards), np.diff(ends, prepend=0))
    indices = _shards(order, owners, spec.num_clients)
    if empty := [client for client, shard in enumerate(indices) if not len(shard)]:
        raise FLTestError(
            f"the {spec.data_distribution} partition leaves client {empty[0]} empty; lower "
            "dataset_partitions, raise dirichlet_alpha or change partition_seed"
        )
    return indices


def _shards(order: np.ndarray, owners: np.ndarray, count: int) -> list[np.ndarray]:
    """Of the first `count` owners, by one sort, since there may be thousands of them."""
    ranked = np.argsort(owners, kind="stable")
    return np.split(order[ranked], np.searchsorted(owners[ranked], np.arange(count + 1)))[1:-1]


def _class_shares(spec: RunSpec, rng: np.random.Generator) -> np.ndarray:
    """Classes × shards: in what proportion each class is dealt out."""
    classes, shards, each = spec.num_classes, spec.dataset_partitions, spec.classes_per_partition
    if spec.data_distribution == "dirichlet":
        return rng.dirichlet(np.full(shards, spec.dirichlet_alpha), size=classes)
    # Dealt from shuffled decks, so that every class is used before any is used twice.
    shares = np.zeros((classes, shards))
    deck: list[int] = []
    for shard in range(shards):
        if len(deck) < each:
            deck += [label for label in rng.permutation(classes).tolist() if label not in deck]
        shares[deck[:each], shard] = 1
        del deck[:each]
    return shares
