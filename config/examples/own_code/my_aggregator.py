"""An NVFlare aggregator of one's own."""

from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.aggregators.model_aggregator import ModelAggregator


class WeightedMean(ModelAggregator):
    def reset_stats(self):
        self.sums, self.total = {}, 0

    def accept_model(self, model):
        count = model.meta["NUM_STEPS_CURRENT_ROUND"]
        self.sums = {name: self.sums.get(name, 0) + count * array for name, array in model.params.items()}
        self.total += count

    def aggregate_model(self):
        return FLModel(params={name: array / self.total for name, array in self.sums.items()})
