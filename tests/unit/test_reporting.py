import csv
import io
import shutil
from xml.etree import ElementTree

import pytest
from helpers import made_up_run, overview_of, terminal
from playwright.sync_api import expect, sync_playwright

from fltest.records.findings import Finding
from fltest.reporting.exports import junit_xml, tidy_csv
from fltest.reporting.page import html_page

MARKUP = "<script>window.injected=1</script><b>[red]x"
FORMULA = "=1+1"
UNWEIGHTED = Finding(
    round=1,
    stage="aggregation",
    cause="unweighted",
    message="all clients were weighted equally",
    expected_weights=[0.4, 0.6],
    found_weights=[0.5, 0.5],
)


@pytest.fixture(scope="module")
def small():
    return overview_of(
        [
            made_up_run(name=FORMULA),
            made_up_run(framework="flwr", name=MARKUP, finding=UNWEIGHTED),
            made_up_run(framework="nvflare", error="broke \x1b[2J", seed=1),
        ]
    )


@pytest.fixture(scope="module")
def large():
    return overview_of(
        [
            made_up_run(framework=name, seed=seed, finding=UNWEIGHTED if name == "flwr" and seed % 5 == 0 else None)
            for seed in range(500)
            for name in ("reference", "flwr")
        ]
    )


def test_the_terminal_states_shared_settings_once_and_ends_with_the_diagnosis(small):
    text = terminal(small)
    assert text.splitlines()[0].startswith("dataset mnist, data_distribution iid, model_name LeNet")
    assert text.splitlines()[1].split()[:2] == ["run", "seed"]
    assert text.index("[✓ PASS]") < text.index("[✗ FAIL]") < text.index("expected 0.40 0.60, found 0.50 0.50")
    assert MARKUP in text
    assert "\x1b" not in text
    assert text.splitlines()[-1] == "FAIL: 2 PASS, 3 FAIL"


def test_a_thousand_cells_fit_a_screen_or_two(large):
    text = terminal(large)
    assert len(text.splitlines()) <= 50
    assert "99 more fail the same way" in text


def test_junit_has_a_case_for_each_outcome(small):
    root = ElementTree.fromstring(junit_xml(MARKUP, small))
    assert (root.get("tests"), root.get("failures")) == ("5", "3")
    assert [case.get("name") for case in root.iter("testcase")] == [outcome.name for outcome in small.outcomes]
    assert not list(root.iter("script"))


def test_the_csv_has_a_row_for_each_run_and_round_and_no_formula(small):
    rows = list(csv.DictReader(io.StringIO(tidy_csv(small).decode("utf-8-sig"))))
    assert [(row["run_name"], row["round"]) for row in rows] == [
        *(("'" + FORMULA, "1"), ("'" + FORMULA, "2"), (MARKUP, "1"), (MARKUP, "2"), ("nvflare", ""))
    ]
    assert rows[1]["loss"] == "0.5"


@pytest.fixture(scope="module")
def open_page(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    folder, trouble = tmp_path_factory.mktemp("page"), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def opened(overview):
            (folder / "page.html").write_text(html_page(MARKUP, overview, folder))
            page = browser.new_page(offline=True)
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
            page.goto((folder / "page.html").as_uri())
            return page

        expect.set_options(timeout=60_000)
        yield opened
        browser.close()
    assert not trouble


def test_the_page_draws_offline_and_keeps_text_as_text(open_page, small):
    page = open_page(small)
    expect(page.locator("h1")).to_have_text(f"✗ FAIL {MARKUP}")
    expect(page.locator("#failures [data-chart=weights] .point")).to_have_count(4)
    expect(page.locator("#failures [data-chart=errors] .legendtext")).to_have_text(["error", "bound"])
    page.locator("#grid button").first.click()
    chart = page.locator("#grid [data-chart=accuracy]").first
    chart.scroll_into_view_if_needed()
    expect(chart.locator(".legendtext")).to_have_text([FORMULA, MARKUP])
    assert page.evaluate("window.injected") is None


def test_the_page_of_a_thousand_cells_filters_and_draws_only_what_is_open(open_page, large):
    page = open_page(large)
    expect(page.locator("#grid tbody:not([hidden])")).to_have_count(500)
    page.check("#only-failures")
    expect(page.locator("#grid tbody:not([hidden])")).to_have_count(100)
    page.fill("#filter", "seed=495")
    expect(page.locator("#grid tbody:not([hidden])")).to_have_count(1)
    expect(page.locator(".js-plotly-plot")).to_have_count(2)
