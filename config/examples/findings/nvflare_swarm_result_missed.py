"""NVFlare alone: two sites send 0 and 2 to a swarm's aggregating site, whose handler takes 0.5 s. The mean is 1."""

import logging
import sys
import threading
import time

import numpy as np
from nvflare.apis.dxo import DXO, from_shareable
from nvflare.apis.fl_constant import ReservedKey
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.shareable import Shareable
from nvflare.app_common.aggregators import InTimeAccumulateWeightedAggregator
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.ccwf.swarm_client_ctl import Gatherer, SwarmClientController


class Engine:
    def fire_event(self, event_type, fl_ctx):
        aggregator.handle_event(event_type, fl_ctx)
        time.sleep(0.5 * (event_type == AppEventType.BEFORE_CONTRIBUTION_ACCEPT))


class Site(SwarmClientController):  # with only the sending of the new model replaced
    def _end_gather(self, gatherer):
        self.mean, self.asked_to_stop = from_shareable(gatherer.aggregate()).data["w"], True


logging.disable()
site, aggregator, names = Site(), InTimeAccumulateWeightedAggregator(expected_data_kind="WEIGHTS"), ["site-1", "site-2"]
context = FLContextManager(engine=Engine(), identity_name="site-3", job_id="job").new_context()
context.get_engine().fire_event("_start_run", context)
site.gatherer = gatherer = Gatherer(Shareable(), context, 0, site, aggregator, None, names, names, 2, 10, None)
(monitor := threading.Thread(target=site._monitor_gather)).start()
for name, value in zip(names, (0.0, 2.0), strict=True):
    result = DXO("WEIGHTS", {"w": np.array(value)}).to_shareable()
    result.set_header(AppConstants.CURRENT_ROUND, 0)
    result.add_cookie(AppConstants.CONTRIBUTION_ROUND, 0)
    result.set_peer_props({ReservedKey.IDENTITY_NAME: name})
    gatherer.gather(name, result, context)
monitor.join()
print(f"expected: 1\nfound:    {site.mean:g}")
sys.exit(bool(site.mean != 1))
