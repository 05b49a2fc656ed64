"""What a site's result passes through on its way to the controller."""

from typing import Any

from nvflare.apis.dxo import from_shareable
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.shareable import make_reply

from fltest.federation.facade import open_federation
from fltest.frameworks.nvflare.site import FAILED_KEY


class FailureFilter(Filter):
    """Turns a planned failure into the reply of an executor that has raised."""

    def process(self, shareable: Any, fl_ctx: Any) -> Any:
        if shareable.get_return_code() != ReturnCode.OK or not from_shareable(shareable).get_meta_prop(FAILED_KEY):
            return shareable
        reply = make_reply(ReturnCode.EXECUTION_EXCEPTION)
        reply.set_cookie_jar(shareable.get_cookie_jar())
        return reply


def site_filters(scratch: str) -> list[Any]:
    """Those of a site's training result, in order."""
    return [FailureFilter()] if open_federation(scratch).spec.failure_rate else []
