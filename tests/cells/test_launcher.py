from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing import forkserver

from helpers import TINY, specs_of


def test_a_cell_that_starts_does_not_take_the_exit_status_of_one_that_ends(cell, monkeypatch):
    (spec,) = specs_of(**TINY)
    ending, starting = cell.lay_out(spec), cell.lay_out(spec)
    read, started = forkserver.read_signed, []

    def read_after_another_start(descriptor):
        if (ending / "metrics.json").exists() and not started:
            started.append(None)
            started[0] = pool.submit(cell.launcher.run, starting)
            wait(started, timeout=1)
        return read(descriptor)

    monkeypatch.setattr(forkserver, "read_signed", read_after_another_start)
    with ThreadPoolExecutor() as pool:
        assert cell.launcher.run(ending) == 0
        assert started[0].result() == 0
