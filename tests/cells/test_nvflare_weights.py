"""NVFlare sums a float16 model in float16, so the size of the weight that a site sends decides where it overflows."""

from helpers import assert_passes

# 6,000 examples in all, which are about 190 steps.
WHOLE_DATASET = {"data_distribution": "iid", "dataset_partitions": 3, "num_rounds": 1}


def test_a_model_that_survives_nvflares_step_counts_passes(cell):
    assert_passes(cell("nvflare", model_name="models.py:float16_of_100", **WHOLE_DATASET))


def test_an_overflow_that_step_counts_reach_is_reported(cell):
    record = cell("nvflare", model_name="models.py:float16_of_1000", **WHOLE_DATASET)
    assert [finding.cause for finding in record.audit.findings] == ["non_finite"]


def test_a_batch_larger_than_any_shard_does_not_make_updates_underflow(cell):
    assert_passes(cell("nvflare", model_name="models.py:float16", strategy="fedavgm", client_batch_size=1_000_000))
