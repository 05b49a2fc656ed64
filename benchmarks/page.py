"""The page's size and speed with 2 and with 10,000 made-up runs of ten rounds, one in fifty of which fails."""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from fltest._base.seeds import stable_hash
from fltest.config.labels import Labeller
from fltest.judging.outcomes import audit_outcomes
from fltest.records.findings import Audit, Finding
from fltest.records.reports import Report, RunResult, now, summarise
from fltest.reporting.overview import Overview
from fltest.reporting.page import html_page
from fltest.testing.differential import cross_framework

SHARED = {"dataset": "mnist", "data_distribution": "iid", "model_name": "MLP", "num_clients": 3, "num_rounds": 10}


def made_up(number: int) -> RunResult:
    name, config = ("reference", "flwr")[number % 2], number // 2
    rng, run_id = np.random.default_rng(config), stable_hash(number)
    history = {r: {"accuracy": rng.random(), "loss": rng.random(), "weights_digest": ""} for r in range(1, 11)}
    finding = Finding(round=1, stage="aggregation", cause=f"fault_{config % 8}", message="it is wrong")
    return RunResult(
        run_id=run_id,
        run_name=name,
        framework=name,
        logical_key=str(config),
        engine="inprocess",
        aggregation="built-in",
        num_classes=10,
        folder=f"results/cells/{run_id}-{stable_hash(name)[:12]}",
        status="success",
        duration_seconds=rng.random(),
        params=SHARED | {"seed": config % 5, "client_lr": (1 + config // 5) / 1000},
        final=history[10],
        history=history,
        audit=Audit(finding=finding if number % 50 == 1 else None, error_over_bound={r: rng.random() for r in history}),
    )


def measure(count: int, file: Path) -> str:
    runs = [made_up(number) for number in range(count)]
    outcomes = cross_framework(runs) + audit_outcomes(runs, Labeller(run.params for run in runs))
    facts = {"title": "", "timestamp": now(), "kind": "differential", "experiment": "", "config": "my.yaml"}
    overview = Overview([Report(**facts, tolerance=0.05, summary=summarise(outcomes), outcomes=outcomes, runs=runs)])
    start = time.perf_counter()
    file.write_text(html_page("benchmark", overview, file.parent), "utf-8")
    written = time.perf_counter() - start
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(file.as_uri())
        page.wait_for_selector("#grid")
        opened, start = time.perf_counter() - start, time.perf_counter()
        page.fill("#filter", "flwr")
        page.wait_for_selector("#matches:not(:empty)")
        times = f"written in {written:.1f} s, open in {opened:.2f} s, filtered in {time.perf_counter() - start:.2f} s"
    return f"{count:,} runs: {file.stat().st_size / 1000:,.0f} kB, {times}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for size in (2, 10_000):
            print(measure(size, Path(folder, "page.html")))
