"""Importing large packages quickly, in a process that FLTest has started itself."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector, and then hide from it all that exists.

    Imports make many objects and little garbage, and searching them takes a third of their time. A later search
    in a fork would also touch, and so copy, every page.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
