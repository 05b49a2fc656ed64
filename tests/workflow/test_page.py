"""The page, driven in a real browser."""

import math
import shlex
import shutil

import pytest
from helpers import NUMPY_APP, command, edited_copy, made_up_run, overview_of, write_config
from playwright.sync_api import expect, sync_playwright

from fltest import read_report
from fltest.records.findings import Finding
from fltest.reporting.page import html_page
from fltest.testing.known import known_findings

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


def with_findings(run, *causes):
    for round, cause in enumerate(causes, start=1):
        run.audit.add(finding(cause, round).model_copy(update={"reproduced": True}))
    return run


def test_each_cause_stands_once_with_all_its_runs_and_no_scope_that_they_do_not_show(visit, tmp_path):
    known = {
        one.causes[0]: one.id
        for one in known_findings().values()
        if one.causes and "flwr" in one.frameworks and "fedadam" in one.strategies
    }
    (first, first_id), (second, second_id) = list(known.items())[:2]

    def run(model, seed, *causes):
        return with_findings(made_up_run(0.9, "flwr", strategy="fedadam", model_name=model, seed=seed), *causes)

    runs = [run("MLP", 1, first, second), run("MLP", 2, first, "odd"), run("LeNet", 1, "other", "odd"), run("LeNet", 3)]
    page = visit(written(tmp_path, runs))
    cards = dict(zip(*(page.locator(f".cause {part}").all_text_contents() for part in ("h3", ".facts")), strict=True))
    counts = {title.replace(" ", "_"): int(facts.split()[0]) for title, facts in cards.items()}
    assert (counts, page.locator(".cause").count()) == ({first_id: 2, second_id: 1, "odd": 2, "other": 1}, 4)
    assert [title for title, facts in cards.items() if "model_name" in facts] == []  # no LeNet passes with that seed
    assert "only with seed 1" in cards["other"]
    expect(page.locator(".cause", has_text=second_id.replace("_", " ")).locator("pre")).to_contain_text(
        f"it is {second}"
    )


def test_a_filter_takes_a_name_exactly_and_any_word_that_is_shown(visit, tmp_path):
    runs = [made_up_run(0.9, name, strategy=rule) for name in ("flwr", "flwr_legacy") for rule in ("fedavg", "fedavgm")]
    page = visit(written(tmp_path, [*runs, made_up_run(error="the lamp broke")]))
    for words, shown in {
        "flwr": ["flwr"] * 2,
        "legacy strategy=fedavg": ["flwr_legacy"],
        "framework=flwr dataset=mnist": ["flwr"] * 2,
        "crashed": ["reference"],
        "lamp": ["reference"],
        "flwr aggregates PASS": ["flwr"] * 2,
        "dataset=mnis": [],
    }.items():
        page.fill("#filter", words)
        assert page.locator("#grid tbody td:first-child a").all_text_contents() == shown, words


def test_defenses_stand_beside_the_undefended_figure_and_a_breach_is_never_green(visit, tmp_path):
    def run(name, psnr, *defenses):
        made = made_up_run(name=name, attacks=["dlg"], defenses=list(defenses))
        made.final["reconstruction_psnr"] = psnr
        return made

    runs = [run("open", 48.0), run("clipped", 45.0, "norm_clip"), run("noisy", 9.0, "gradient_noise")]
    runs += [made_up_run(0.9, name="clean"), made_up_run(0.1, name="flipped", attacks=["sign_flip"])]
    page = visit(
        written(tmp_path, [*runs, made_up_run(0.6, name="robust", attacks=["sign_flip"], defenses=["median"])])
    )
    rows = list(zip(*(column(page, name, "#defenses") for name in ("defense", "undefended", "result")), strict=True))
    assert rows == [
        ("none", "48", "the attack does harm"),
        ("norm_clip", "48", "does not stop it"),
        ("gradient_noise", "48", "stops it"),
        ("none", "0.1", "the attack does harm"),
        ("median", "0.1", "weakens it"),
    ]
    statuses = dict(zip(column(page, "run"), column(page, "status"), strict=True))
    assert ["PASS" in statuses[name] for name in ("open", "clipped", "noisy")] == [False, False, True]
    expect(page.locator("#breaches")).to_contain_text("a private image was reconstructed in 2 runs")
    expect(page.locator("h1 .PASS")).to_have_count(0)


def test_equal_curves_are_both_seen_a_run_keeps_its_colour_and_nan_is_marked(visit, tmp_path):
    runs = [made_up_run(0.9, name) for name in ("reference", "flwr")] + [made_up_run(math.nan, "nvflare")]
    page = visit(written(tmp_path, runs))
    curves = page.locator("[data-chart=accuracy] .curve")
    under, over = (int(curves.nth(place).get_attribute("stroke-width")) for place in (0, 1))
    colour = curves.nth(1).get_attribute("stroke")
    assert under > over
    expect(page.locator("[data-chart=accuracy] .nan")).to_have_count(1)
    page.fill("#filter", "flwr")
    expect(curves).to_have_count(1)
    assert curves.get_attribute("stroke") == colour


def test_on_a_phone_a_runs_name_stays_while_the_table_scrolls(visit, many):
    page = visit(many, viewport={"width": 320, "height": 700})
    assert page.locator("#table-runs").evaluate("table => (table.scrollLeft = 999, table.scrollLeft)") > 50
    assert page.locator("#grid tbody td").first.bounding_box()["x"] >= 0


def test_every_failure_has_a_next_step_and_a_card_offers_only_what_the_filter_shows(visit, many):
    page = visit(f"{many}#q=seed%3D7")
    expect(page.locator(".cause h3")).to_have_text(["fault 0"])
    page.locator(".cause h3 a").click()
    expect(page.locator("#detail h2").first).to_contain_text("seed=7")
    expect(page.locator("#detail")).to_contain_text("Next: ")


def test_relations_come_before_the_runs_and_a_diverged_run_gets_advice_that_fits(visit, real):
    page = visit((real / "reports" / "test.html").as_uri())
    assert page.locator("#relations").bounding_box()["y"] < page.locator("#grid").bounding_box()["y"]
    expect(page.locator("#diverged")).to_contain_text("lower client_lr, which is 1e+06")
    expect(page.locator("#diverged")).not_to_contain_text("weaken")


def test_an_apps_page_has_the_place_the_federation_what_was_probed_and_commands_that_work(visit, tmp_path):
    app = edited_copy(NUMPY_APP, tmp_path / "my app", {"client.py": {'message.content["config"]["lr"]': "0.1"}})
    assert command(app, "audit", ".", "--nodes", "3").returncode == 1
    page = visit((app / "reports" / "my app.html").as_uri())
    expect(page.locator(".cause")).to_contain_text("Where: client.py, train")
    assert [text.split()[0] for text in column(page, "round 3", ".federation")] == ["40", "65", "90"]
    expect(page.locator(".federation .FAIL")).to_have_count(1)
    expect(page.locator("#coverage")).to_contain_text("in the first 2 rounds only")
    assert page.locator("#coverage").bounding_box()["y"] < page.locator("#grid").bounding_box()["y"]
    replay, acceptance, again = page.locator(".cause .command code").all_text_contents()
    assert "setting_ignored is still there" in command(app, *shlex.split(replay)[1:]).stdout
    with (app / "pyproject.toml").open("a") as file:
        file.write(f"\n{acceptance}\n")
    assert command(app, *shlex.split(again)[1:]).returncode == 0
