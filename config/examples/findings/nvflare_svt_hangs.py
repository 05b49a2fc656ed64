"""NVFlare alone: SVTPrivacy on the update of a site whose training has diverged."""

import signal
import sys

import numpy as np
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.filters.svt_privacy import SVTPrivacy


def give_up(*_):
    print("expected: an update or an error\nfound:    still running after 5 s of processor time")
    sys.exit(1)


update = DXO(DataKind.WEIGHT_DIFF, {"weight": np.full(10, np.nan, np.float32)})
signal.signal(signal.SIGVTALRM, give_up)
signal.setitimer(signal.ITIMER_VIRTUAL, 5)
try:
    SVTPrivacy().process_dxo(update, update.to_shareable(), FLContext())
except ValueError as error:
    print(f"refused: {error}")
