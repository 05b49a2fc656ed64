"""An NVFlare job whose sites pass models among themselves: `job.py KIND TRANSFER SEED`."""

import sys

from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
from nvflare.app_common.ccwf import ccwf_job
from nvflare.app_common.ccwf.comps.simple_model_shareable_generator import SimpleModelShareableGenerator
from nvflare.job_config.script_runner import FrameworkType, ScriptRunner
from parts import SlowHandler, Start

kind, transfer, seed = sys.argv[1:]
job = ccwf_job.CCWFJob(name="peers", min_clients=3)
runner = ScriptRunner("client.py", script_args=seed, framework=FrameworkType.NUMPY, params_transfer_type=transfer)
shared = runner, Start(), SimpleModelShareableGenerator()
if kind.endswith("ring"):
    order = "random" if kind == "random_ring" else "fixed"
    job.add_cyclic(ccwf_job.CyclicServerConfig(4, cyclic_order=order), ccwf_job.CyclicClientConfig(*shared))
else:
    mean = InTimeAccumulateWeightedAggregator(expected_data_kind="WEIGHTS" if transfer == "FULL" else "WEIGHT_DIFF")
    job.add_swarm(
        ccwf_job.SwarmServerConfig(6, max_status_report_interval=20),
        ccwf_job.SwarmClientConfig(*shared, mean, min_responses_required=3),
    )
    if kind == "slow_swarm":
        job.to_clients(SlowHandler())
job.simulator_run("workspace", n_clients=3, threads=3)
