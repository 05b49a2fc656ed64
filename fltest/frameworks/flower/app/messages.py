"""Reading and changing the messages of both of Flower's APIs."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.common import Array, ArrayRecord

from fltest._base.arrays import Weights
from fltest.checks._replay import Answer, Numbers, numbers_in

LEGACY_WEIGHT = "num_examples"


def kind_of(message: Any) -> str:
    """`train`, `evaluate` or another, without the action after the dot."""
    return str(message.metadata.message_type).partition(".")[0]


def _decoded(tensors: Mapping[str, bytes]) -> Weights:
    """A tensor that is not NumPy's, such as a tree's bytes, is taken as bytes."""
    arrays = {}
    for name, data in tensors.items():
        try:
            arrays[name] = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        except (ValueError, EOFError):
            arrays[name] = np.frombuffer(data, np.uint8)
    return {name: array for name, array in arrays.items() if array.size and array.dtype.kind in "biuf"}


def arrays_in(record: Mapping[str, Any]) -> Weights:
    """Return the tensors of an ArrayRecord."""
    return _decoded({name: array.data for name, array in record.items()})


def arrays_of_parameters(parameters: Any) -> Weights:
    """Return the tensors of a model of the legacy API."""
    return _decoded({str(place): data for place, data in enumerate(parameters.tensors)})


def as_record(arrays: Weights) -> Any:
    """Flower's ArrayRecord."""
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def model_key(message: Any) -> str | None:
    """Which of a message's ArrayRecords is the model."""
    keys = list(message.content.array_records) if message.has_content() else []
    return "arrays" if "arrays" in keys else next(iter(keys), None)


def model_in(message: Any) -> Weights:
    """Empty if the message holds none."""
    key = model_key(message)
    return {} if key is None else arrays_in(message.content[key])


def put_model(message: Any, model: Weights) -> Any:
    """Replace those of the message's tensors, and return the new record."""
    key = model_key(message)
    record = message.content[key] = ArrayRecord({**message.content[key], **as_record(model)})
    return record


def settings_in(message: Any) -> Numbers:
    """The numbers in all of its ConfigRecords."""
    return {
        key: value for record in message.content.config_records.values() for key, value in numbers_in(record).items()
    }


def answer_in(reply: Any, weight_key: str) -> Answer:
    """A client's reply. The legacy API carries its metrics in a ConfigRecord."""
    records = [*reply.content.metric_records.values()] if reply.has_content() else []
    if reply.has_content():
        records += [record for key, record in reply.content.config_records.items() if key.endswith("res.metrics")]
    metrics: Numbers = {}
    for record in records:
        metrics = numbers_in(record) | metrics
    weight = metrics.pop(weight_key, metrics.pop(LEGACY_WEIGHT, None))
    return Answer(arrays=model_in(reply), weight=weight, metrics=metrics)
