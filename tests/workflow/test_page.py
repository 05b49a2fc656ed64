"""The page, driven in a real browser."""

import shlex
import shutil

import pytest
from helpers import command, made_up_run, overview_of, write_config
from playwright.sync_api import expect, sync_playwright

from fltest import read_report
from fltest.records.findings import Finding
from fltest.reporting.page import html_page

MARKUP = "</script><script>window.injected=1</script><img src=x onerror='window.injected=1'>"
CODE = """
class Broken:
    def update(self, trained, received, turn):
        print("the last words")
        raise ValueError("the client broke")
"""
pytestmark = pytest.mark.xdist_group("page")


@pytest.fixture(scope="module")
def visit():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")
    trouble = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))

        def visit(address, **options):
            page = browser.new_page(offline=True, **options)
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
            page.goto(address)
            page.wait_for_selector("main h2")
            return page

        expect.set_options(timeout=30_000)
        yield visit
        browser.close()
    assert not trouble


def written(folder, runs, name="made up"):
    (folder / "page.html").write_text(html_page(name, overview_of(runs), folder), "utf-8")
    return (folder / "page.html").as_uri()


def finding(cause, round=1):
    weights = {"clients": [0, 1], "expected_weights": [0.4, 0.6], "found_weights": [0.5, 0.5]}
    return Finding(round=round, stage="aggregation", cause=cause, message=f"it is {cause} {'long_' * 30}", **weights)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Flower's 32 failed audits have seven causes, and each spoils a comparison. NVFlare's four have an eighth."""
    runs = []
    for seed in range(32):
        runs += [
            made_up_run(0.9 - seed / 1000, seed=seed),
            made_up_run(0.5, "flwr", seed=seed, finding=finding(f"fault_{seed % 7}", 1 + seed % 2)),
            made_up_run(0.9, "nvflare", seed=seed, finding=finding("unweighted") if seed < 4 else None),
        ]
    return written(tmp_path_factory.mktemp("many"), runs)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my page")
    (folder / "mine.py").write_text(CODE)
    backdoor = {"attacks": [{"name": "backdoor", "target_clients": [0]}]}
    runs = [
        {"name": "open", **backdoor},
        {"name": "defended", "defenses": ["median"], **backdoor},
        {"name": "hasty", "client_lr": 1e6},
        {"name": "broken", "attacks": ["mine.py:Broken"]},
    ]
    relation = {"relation": "rounds_monotonic", "values": [1, 2], "tolerance": 0.5}
    config = write_config(folder, "my grid.yaml", runs=runs, testing={"metamorphic": [relation]})
    assert [command(folder, check, config).returncode for check in ("run", "metamorphic")] == [1, 0]
    return folder


def column(page, name, table="#grid"):
    place = page.locator(f"{table} th").all_text_contents().index(name)
    return page.locator(f"{table} tbody td:nth-child({place + 1})").all_text_contents()


def test_the_verdict_comes_first_and_then_each_cause_with_all_its_failures(visit, many):
    page = visit(many)
    expect(page.locator("#verdict")).to_have_text("68 failures of 8 causes.")
    expect(page.locator(".cause h3")).to_have_text(
        [*(f"fault {n}" for n in range(4)), "unweighted", "fault 4", "fault 5", "fault 6"]
    )
    card = page.locator(".cause").first
    expect(card.locator(".facts")).to_contain_text(
        "10 failures on flwr; 5 of them in comparisons that it spoils; from round 1 or 2"
    )
    card.locator("summary").click()
    expect(card.locator("li")).to_have_count(10)
    card.locator("li a").last.click()
    expect(page.locator("#detail h2").first).to_contain_text(
        "reference, flwr, nvflare: mnist/iid LeNet, 10 clients, 2 rounds"
    )
    expect(page.locator("#detail")).to_contain_text("The final accuracy of these runs may differ by at most 0.05.")


def test_a_filter_narrows_cards_and_grid_and_outlasts_back_and_a_reload(visit, many):
    page = visit(many)
    page.fill("#filter", "NVFlare")
    page.check("#only-failures")
    page.locator(".cause h3 a").click()
    assert column(page, "found", "#weights") == ["0.5000", "0.5000"]
    for move in (page.go_back, page.reload):
        move()
        expect(page.locator("#matches")).to_have_text("4 runs, 4 failures")
        expect(page.locator(".cause h3")).to_have_text(["unweighted"])
        assert (column(page, "run"), page.input_value("#filter")) == (["nvflare"] * 4, "NVFlare")
    page.fill("#filter", "seed=1")
    assert column(page, "seed") == ["1", "1"]
    page.fill("#filter", "nothing")
    expect(page.locator("#grid")).to_contain_text("No run matches")


def test_columns_sort_and_seeds_have_a_mean_and_a_band(visit, many):
    page = visit(f"{many}#q=reference")
    page.locator("#grid").get_by_role("button", name="accuracy").click()
    assert column(page, "seed")[:2] == ["31", "30"]
    page.keyboard.press("Enter")
    assert column(page, "seed")[:11] == list(map(str, range(11)))
    assert column(page, "accuracy", "#seeds") == ["0.8845 ± 0.009381"]
    expect(page.locator("[data-chart=accuracy] .band")).to_have_count(1)


def test_a_phone_in_the_dark_and_a_keyboard(visit, many):
    page = visit(many, viewport={"width": 390, "height": 700}, color_scheme="dark")
    fits = "document.documentElement.scrollWidth <= innerWidth"
    assert page.evaluate(fits)
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 30)"
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#detail h2").first).to_be_focused()
    assert page.evaluate(fits)
    for key in ("Shift+Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".cause h3 a").first).to_be_focused()
    expect(page.locator(":focus")).to_be_in_viewport()


def test_users_text_stays_text(visit, tmp_path):
    runs = [made_up_run(name=MARKUP, error=MARKUP), made_up_run(framework="flwr", name=MARKUP + "2")]
    page = visit(written(tmp_path, runs, MARKUP))
    expect(page.locator("h1")).to_have_text(f"✗ FAIL {MARKUP}")
    expect(page.locator(".legend li").last).to_contain_text(MARKUP)
    page.locator(".cause h3 a").click()
    expect(page.locator(".crash pre")).to_have_text(MARKUP)
    assert page.evaluate("[window.injected, document.images.length]") == [None, 0]


@pytest.mark.slow
def test_ten_thousand_runs_are_drawn_a_hundred_at_a_time(visit, tmp_path):
    one = made_up_run()
    runs = [
        one.model_copy(update={"run_id": f"{n:016x}", "logical_key": str(n), "params": one.params | {"seed": n}})
        for n in range(10_000)
    ]
    page = visit(written(tmp_path, runs))
    assert page.evaluate("document.querySelectorAll('*').length") < 3000
    page.locator("#grid .more").click()
    expect(page.locator("#grid tbody tr")).to_have_count(200)
    page.fill("#filter", "seed=9999")
    assert column(page, "seed") == ["9999"]


def test_a_real_report_shows_every_metric_divergence_and_rules(visit, real):
    file = real / "reports" / "test.html"
    page = visit(file.as_uri())
    assert file.stat().st_size < 100_000
    runs = {run.run_name: run for run in read_report(real / "reports" / "test_run.json").runs}
    shown = dict(zip(column(page, "run"), column(page, "attack_success_rate"), strict=True))
    assert float(shown["defended"]) == pytest.approx(runs["defended"].final["attack_success_rate"], rel=1e-3)
    assert "median" in column(page, "strategy")
    expect(page.locator("[data-chart=attack_success_rate]")).to_be_visible()
    expect(page.locator("#about")).not_to_contain_text("defenses")
    expect(page.locator("#diverged")).to_contain_text("Training diverged in 1 run")
    status = dict(zip(column(page, "run"), column(page, "status"), strict=True))["hasty"]
    assert ("diverged" in status, "PASS" in status) == (True, False)
    page.get_by_text("metamorphic: 1 result").click()
    expect(page.locator("#checks")).to_contain_text("As num_rounds goes through 1, 2, the final accuracy may not drop")


def test_a_crash_has_its_log_a_link_and_a_command_that_runs_it_alone(visit, real):
    page = visit((real / "reports" / "test.html").as_uri(), permissions=["clipboard-read", "clipboard-write"])
    page.locator(".cause h3 a").click()
    page.get_by_role("button", name="Copy: Run it again").click()
    expect(page.get_by_text("Copied", exact=True)).to_be_visible()
    _, *words = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    page = visit(page.url)
    expect(page.locator(".crash")).to_contain_text(["the client broke"])
    expect(page.locator(".crash")).to_contain_text(["the last words"])
    page.get_by_role("link", name="Its log").click()
    expect(page.locator("body")).to_contain_text("the last words")
    assert command(real, *words).returncode == 1
    assert [run.run_name for run in read_report(real / "reports" / "test_only_run.json").runs] == ["broken"]
    assert len(read_report(real / "reports" / "test_run.json").runs) == 4
    assert "it has no run 0 to check" in command(real, *words[:-1], "0").stderr
