"""The job's first model, and a handler that takes its time."""

import time
from typing import Any

import numpy as np
from nvflare.apis.fl_component import FLComponent
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.abstract.model_persistor import ModelPersistor
from nvflare.app_common.app_event_type import AppEventType


class Start(ModelPersistor):
    def load_model(self, fl_ctx: Any) -> Any:
        rng = np.random.default_rng(0)
        shapes = {"float32": (8, 4), "float64": (5,)}
        model = {f"{dtype}.weight": rng.normal(size=shape).astype(dtype) for dtype, shape in shapes.items()}
        return make_model_learnable(model | {"empty.weight": np.zeros((0, 4), "float32")}, {})

    def save_model(self, model: Any, fl_ctx: Any) -> None:
        pass


class SlowHandler(FLComponent):
    """Takes as long over each result as a look at a large model would."""

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        if event_type == AppEventType.BEFORE_CONTRIBUTION_ACCEPT:
            time.sleep(0.1)
