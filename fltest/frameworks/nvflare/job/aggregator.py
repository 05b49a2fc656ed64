"""Replaying a round on a user's aggregator. It is changed by this, so call it in a fork."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nvflare.apis.dxo import DataKind
from nvflare.app_common.utils.fl_model_utils import FLModelUtils

from fltest._base.arrays import Weights, digest, update_of
from fltest._base.rounds import Reply
from fltest.frameworks.nvflare.job.tasks import answer_in, arrays_in, dxo_in


def replay_aggregator(
    aggregator: Any,
    takes_shareables: bool,
    shareables: dict[Any, Any],
    replies: Sequence[Reply],
    model: Weights,
    fl_ctx: Any,
) -> tuple[Weights, bool]:
    """Give the emptied aggregator the real results with these arrays. Return its model, and whether it changed them."""
    given = []
    aggregator.reset(fl_ctx) if takes_shareables else aggregator.reset_stats()
    for reply in replies:
        shareable = shareables[reply.client]
        dxo = dxo_in(shareable)
        for name, array in reply.arrays.items():
            like, sent = (
                dxo.data[name],
                update_of(array, model[name]) if dxo.data_kind == DataKind.WEIGHT_DIFF else array,
            )
            dxo.data[name] = (
                like.new_tensor(sent) if hasattr(like, "new_tensor") else np.array(sent, np.asarray(like).dtype)
            )
        given.append((dict(dxo.data), digest(arrays_in(dxo.data))))
        if takes_shareables:
            aggregator.accept(dxo.update_shareable(shareable), fl_ctx)
        else:
            result = FLModelUtils.from_shareable(dxo.update_shareable(shareable))
            result.meta["client_name"] = reply.client
            aggregator.accept_model(result)
    made = aggregator.aggregate(fl_ctx) if takes_shareables else FLModelUtils.to_shareable(aggregator.aggregate_model())
    is_modified = any(digest(arrays_in(arrays)) != mark for arrays, mark in given)
    return answer_in(made, model).arrays, is_modified
