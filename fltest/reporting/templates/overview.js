// The first view: what is wrong, then the runs. Every part follows the filter.

const SEVERITY = ["FAIL", "INCONCLUSIVE", "XPASS", "XFAIL", "PASS", "SKIP"];
const COVERAGE = document.getElementById("coverage"); // of one run, such as an app's, it moves to the top
const severity = (item) => SEVERITY.indexOf(item?.status);
const bySeverity = (items) => [...items].sort((a, b) => severity(a) - severity(b));
const firstLine = (outcome) => outcome.detail.split("\n")[0];
const namesOf = (outcomes) => distinct(outcomes.flatMap((outcome) => outcome.blamed.map((run) => run.name))).join(", ");

const NAMES = new Set(data.runs.flatMap((run) => [run.name, run.framework]).map((name) => name.toLowerCase()));

// A framework's or a run's name finds just that one, and "seed=2" a whole value, so neither flwr_legacy nor seed 20.
function finder(word) {
  if (NAMES.has(word)) return (run) => run.names.includes(word);
  if (!/.=./.test(word)) return (run, text) => text.includes(word);
  const whole = new RegExp(`[ (]${word.replace(/\W/g, "\\$&")}[ (),;]`);
  return (run, text) => whole.test(text);
}

function filtered() {
  const finders = (state().get("q") ?? "").toLowerCase().split(/\s+/).filter(Boolean).map(finder), onlyFailures = state().has("failures");
  const fits = (run, outcome) => finders.every((finds) => finds(run, run.text + (outcome?.text ?? "")));
  const outcomes = new Set(data.outcomes.filter((outcome) =>
    (!onlyFailures || outcome.status === "FAIL") && outcome.blamed.some((run) => fits(run, outcome))));
  const runs = data.runs.filter((run) => (!onlyFailures && fits(run)) || run.outcomes.some((outcome) =>
    outcomes.has(outcome) && outcome.blamed.includes(run) && fits(run, outcome)));
  return { outcomes, runs, isNarrowed: onlyFailures || finders.length > 0 };
}

function failureItem({ outcome, round }) {
  const since = round !== null && html("span", { class: "quiet" }, ` from round ${round}`);
  return html("li", null, link(outcome, `${outcome.check}, ${outcome.title}`), since);
}

const opened = new Set(); // the lists that the reader has unfolded

function folded(key, summary, draw) {
  const details = html("details", { open: opened.has(key) }, html("summary", null, summary));
  const drawOnce = () => details.open && details.children.length === 1 && fill(details, null, [draw()]);
  details.ontoggle = () => {
    details.open ? opened.add(key) : opened.delete(key);
    drawOnce();
  };
  drawOnce();
  return details;
}

function nextSteps({ place, advice, reproducer, replay, acceptance }) {
  return [
    place && html("p", null, html("b", null, "Where: "), place),
    html("p", null, html("b", null, "Next: "), advice),
    command("Reproducer", reproducer),
    command("Replay it, for a debugger", replay),
    command("To accept it, add this to pyproject.toml", acceptance),
  ];
}

// All that it shows and offers is of the first failure that the filter has left.
function causeCard({ problem, own, following }) {
  const advice = "its cause is in the audit of one of its runs";
  const all = [...own, ...following.map((outcome) => ({ outcome, round: null, line: firstLine(outcome), advice }))], [first] = all;
  const rounds = distinct(own.map(({ round }) => round).filter((round) => round !== null)).sort((a, b) => a - b);
  const facts = [
    `${count(all.length, "failure")} on ${namesOf(all.map(({ outcome }) => outcome))}`,
    following.length && own.length && `${following.length} of them in comparisons that it spoils`,
    rounds.length && `from round ${rounds.length > 4 ? `${rounds[0]} to ${rounds.at(-1)}` : rounds.join(" or ")}`,
    problem.scope,
    problem.isKnown && "a known finding",
  ];
  return html("article", { class: "cause" },
    html("h3", null, link(first.outcome, problem.title)),
    html("p", { class: "facts" }, facts.filter(Boolean).join("; ")),
    html("pre", null, first.line),
    nextSteps(first),
    !first.reproducer && command("Run it again", first.outcome.rerun),
    all.length > 1 && folded(problem.id, `All ${count(all.length, "failure")}`, () => pagedList("ul", all, failureItem, 50)));
}

function causes(outcomes) {
  const shown = data.problems
    .map((problem) => ({
      problem,
      own: problem.cases.filter(({ outcome }) => outcomes.has(outcome)),
      following: problem.consequences.filter((outcome) => outcomes.has(outcome)),
    }))
    .filter(({ own, following }) => own.length + following.length);
  const body = shown.length ? pagedList("div", shown, causeCard, 30) : html("p", null, "No failure matches the filter.");
  return data.problems.length > 0 && section("causes", "What is wrong", body);
}

function divergedRuns(runs) {
  const some = runs.filter((run) => run.diverged);
  const item = (run) => html("li", null, link(run, `${run.name}: ${run.label}`), `. ${capital(run.diverged)}.`);
  return some.length > 0 && html("div", { id: "diverged" },
    warning(`Training diverged in ${count(some.length, "run")}, whose results show little.`), pagedList("ul", some, item, 3));
}

function relations(outcomes) {
  const some = bySeverity([...outcomes].filter(({ check }) => check === "metamorphic"));
  return some.length > 0 && section("relations", "Relations", pagedList("div", some, outcomeCard, 5));
}

function defenses(runs) {
  const shown = new Set(runs), rows = data.defenses.filter(({ run }) => shown.has(run));
  const columns = [
    { name: "run", value: ({ run }) => run.name, draw: ({ run }) => link(run, run.name) },
    ...["attack", "defense", "metric"].map((name) => ({ name, value: (row) => row[name] })),
    { name: "undefended", value: (row) => row.undefended },
    { name: "in this run", value: (row) => row.figure },
    { name: "result", value: (row) => row.verdict },
  ];
  const rule = "A defense stops an attack if it takes away four fifths of the harm that the same run suffers without it, and weakens it at one fifth.";
  return rows.length > 0 && section("defenses", "Attacks and defenses", html("p", { class: "quiet" }, rule), table("defenses", columns, rows));
}

function runColumns() {
  const hasParity = data.runs.some((run) => run.parity);
  const supplied = (run) => run.aggregation === "supplied" && html("span", { class: "quiet", title: data.words.supplied }, " supplied");
  const parity = ({ parity }) => parity && link(parity, badge(parity.status));
  return [
    { name: "run", value: (run) => run.name, draw: (run) => [link(run, run.name), supplied(run)] },
    { name: "status", value: severity, draw: runBadge },
    ...(hasParity ? [{ name: "parity", value: (run) => run.parity && severity(run.parity), draw: parity }] : []),
    ...data.knobs.map((name, place) => ({ name, value: (run) => run.knobs[place] })),
    ...data.metrics.map((name) => ({ name, value: (run) => run.final[name], draw: (run) => number(run.final[name]) })),
    { name: "seconds", value: (run) => run.seconds },
  ];
}

function grid(runs) {
  const hasSupplied = runs.some((run) => run.aggregation === "supplied");
  return section("grid", "Runs",
    runs.length ? table("runs", runColumns(), bySeverity(runs)) : html("p", null, "No run matches the filter."),
    hasSupplied && html("p", { class: "quiet" }, `Supplied: ${data.words.supplied}`));
}

function acrossSeeds(settings) {
  const metrics = distinct(settings.flatMap(({ spreads }) => Object.keys(spreads)))
    .filter((name) => name === "best_accuracy" || data.metrics.includes(name));
  const seeds = ({ finished, runs }) => (finished < runs.length ? `${finished} of ${runs.length}` : finished);
  const columns = [
    { name: "setting", value: ({ label }) => label },
    { name: "seeds", value: ({ finished }) => finished, draw: seeds },
    ...metrics.map((name) => ({
      name, value: ({ spreads }) => spreads[name]?.[0], draw: ({ spreads }) => spreads[name]?.map(number).join(" ± "),
    })),
  ];
  return settings.length > 0 &&
    section("seeds", "Across seeds", html("p", { class: "quiet" }, "Mean ± standard deviation, over all of a setting's seeds."),
      table("seeds", columns, settings));
}

function comparison(settings) {
  const charts = curves(settings);
  const notes = [
    settings.length > MOST_SERIES && `The first ${MOST_SERIES} of ${count(settings.length, "setting")}; the filter chooses others. `,
    settings.some(({ runs }) => runs.length > 1) && "A line is the mean across seeds, and its band one standard deviation.",
  ];
  return charts.length > 0 && section("curves", "Curves", html("p", { class: "quiet" }, notes), charts);
}

function outcomeCard(outcome) {
  return html("div", { class: "outcome" },
    html("p", null, badge(outcome.status), " ", link(outcome, `${outcome.check}, ${outcome.title}`)), outcomeText(outcome));
}

function outcomeText(outcome) {
  const meaning = !["PASS", "FAIL"].includes(outcome.status) && ` ${data.words[outcome.status]}`;
  return [html("p", { class: "quiet" }, outcome.rule, meaning), html("pre", null, outcome.detail), outcome.warnings.map(warning)];
}

function otherOutcomes(outcomes) {
  const rest = [...outcomes].filter(({ status }) => status !== "FAIL");
  const list = (some) => pagedList("div", some, outcomeCard, 20);
  const notable = {
    "Not judged": rest.filter(({ status }) => status === "INCONCLUSIVE"),
    "Expected failures": rest.filter(({ status }) => status.startsWith("X")),
    "Passed with a warning or a note": rest.filter((one) => one.status === "PASS" && (one.warnings.length || one.hasNotes)),
  };
  const checks = distinct([...outcomes].map(({ check }) => check)).map((check) => {
    const some = bySeverity([...outcomes].filter((outcome) => outcome.check === check));
    return folded(check, `${check}: ${count(some.length, "result")}`, () => list(some));
  });
  const lists = Object.entries(notable).filter(([, some]) => some.length)
    .map(([title, some]) => section(null, title, pagedList("div", some, outcomeCard, 3)));
  return [lists, checks.length > 0 && section("checks", "Every check", checks)];
}

function picture(run) {
  const source = `data:image/png;base64,${run.picture}`;
  return html("figure", null, html("figcaption", null, link(run, `${run.name}: ${run.label}`)),
    html("img", { src: source, alt: "the true image, and its reconstruction to the right" }));
}

function pictures(runs) {
  const some = runs.filter((run) => run.picture), list = html("div", { class: "charts" });
  return some.length > 0 && section("pictures", "True and reconstructed images", list, paged(list, some, picture, 12));
}

function background() {
  const listed = (object) => Object.entries(object).map((pair) => pair.join(" ")).join(", ");
  const terms = (entries) => html("dl", null, entries.map(([term, text]) => [html("dt", null, term), html("dd", null, text)]));
  const pitfall = (one) => folded(one.id, `${one.message} (${one.severity})`, () => html("pre", null, one.fragment));
  return [
    data.pitfalls.length > 0 && section("pitfalls", "What this experiment cannot show", data.pitfalls.map(pitfall)),
    section("about", "About this report",
      html("p", { class: "quiet" }, `Shared settings: ${listed(data.shared) || "none"}`),
      folded("versions", "Versions", () => terms(Object.entries(data.versions).map(([name, all]) => [name, listed(all)]))),
      folded("words", "What the words mean", () => terms(Object.entries(data.words)))),
  ];
}

function overview() {
  const { outcomes, runs, isNarrowed } = filtered(), settings = distinct(runs.map((run) => run.setting));
  const failures = [...outcomes].filter(({ status }) => status === "FAIL").length;
  document.getElementById("matches").textContent = isNarrowed ? `${count(runs.length, "run")}, ${count(failures, "failure")}` : "";
  return [
    divergedRuns(runs), causes(outcomes), relations(outcomes), defenses(runs),
    data.runs.length === 1 && [federation(data.runs[0]), COVERAGE],
    grid(runs), acrossSeeds(settings.filter(({ runs }) => runs.length > 1)),
    comparison(settings), otherOutcomes(outcomes), pictures(runs), background(),
  ];
}
