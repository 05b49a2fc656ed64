"""What a site's result passes through on its way to the controller."""

import pkgutil
from typing import Any

from nvflare.apis.dxo import from_shareable
from nvflare.apis.filter import Filter
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.shareable import make_reply

from fltest._base.arrays import copied
from fltest._base.errors import FLTestError
from fltest.federation.facade import open_federation
from fltest.frameworks.nvflare.catalog import filters_for, missing_package
from fltest.frameworks.nvflare.site import CLIENT_KEY, FAILED_KEY, MISSHAPEN_KEY


class FailureFilter(Filter):
    """Carries out a planned failure: the reply of an executor that has raised, or a tensor of the wrong shape."""

    def process(self, shareable: Any, fl_ctx: Any) -> Any:
        if shareable.get_return_code() != ReturnCode.OK:
            return shareable
        result = from_shareable(shareable)
        if not result.get_meta_prop(FAILED_KEY):
            result.data |= result.meta.pop(MISSHAPEN_KEY, {})
            return result.update_shareable(shareable)
        reply = make_reply(ReturnCode.EXECUTION_EXCEPTION)
        reply.set_cookie_jar(shareable.get_cookie_jar())
        return reply


class ReleaseRecorder(Filter):
    """Records the update that a privacy filter has released."""

    def __init__(self, scratch: str) -> None:
        super().__init__()
        self.scratch = scratch

    def process(self, shareable: Any, fl_ctx: Any) -> Any:
        if shareable.get_return_code() == ReturnCode.OK:
            result = from_shareable(shareable)
            open_federation(self.scratch)._cell.add_seen(result.get_meta_prop(CLIENT_KEY), copied(result.data))
        return shareable


def result_filters(scratch: str) -> tuple[list[Any], list[Any]]:
    """Those of a training result, in order: on the site, and on the server."""
    cell = open_federation(scratch)._cell
    if package := missing_package(cell.strategy):
        raise FLTestError(f"NVFlare needs {package} for this strategy: python -m pip install {package}")
    on_site, on_server = (
        [pkgutil.resolve_name(path)(**arguments) for path, arguments in some] for some in filters_for(cell.strategy)
    )
    failing = [FailureFilter()] if cell.spec.failure_rate else []
    recording = [ReleaseRecorder(scratch)] if on_site and cell.strategy.is_random_on_clients else []
    return [*failing, *on_site, *recording], on_server
