// The view of one run, or of one check's result.

function crash(run) {
  return run.error && html("section", { class: "crash" },
    html("h3", null, `${run.name} crashed`), html("pre", null, run.error),
    run.logEnd && [html("h3", null, "The end of its log"), html("pre", { class: "outcome" }, run.logEnd)]);
}

function auditEvidence(run) {
  const bound = run.errors?.map(([round]) => [round, 1]);
  const errors = bound && chart("error ÷ bound", [{ name: "bound", points: bound }, { name: "error", points: run.errors }], { isLog: true });
  const columns = ["client", "expected", "found"].map((name, place) => ({
    name, value: (row) => (place ? row[place].toFixed(4) : String(row[place])),
  }));
  return [
    run.weights && section("weights", "Each client's weight in the aggregate", table(null, columns, run.weights)),
    errors && section("errors", "The audit, by round", legend(["bound", "error"]), html("div", { class: "charts" }, errors)),
  ];
}

function sideBySide(runs) {
  const hasOneSetting = distinct(runs.map(({ label }) => label)).length === 1;
  const charts = curves(runs.map((run) => ({ label: hasOneSetting ? run.name : `${run.name}: ${run.label}`, runs: [run] })));
  return section(null, "Runs", table(null, runColumns(), runs), charts);
}

function aboutRun(run) {
  const whose = run.implementation ? `${run.implementation} aggregated.` : data.words[run.aggregation];
  return html("p", { class: "quiet" }, `Run ${run.id} on ${run.framework}, engine ${run.engine}. ${whose ?? ""} `,
    run.log && html("a", { href: run.log.join(run.id) }, "Its log"));
}

const peersOf = (run) => [run, ...data.runs.filter((other) => other.group === run.group && other !== run)];

function runView(run) {
  return [
    html("h2", { tabindex: -1 }, runBadge(run), ` ${run.name}: ${run.label}`),
    aboutRun(run),
    run.diverged && warning(run.diverged),
    crash(run),
    command("Run it again", run.outcomes.find(({ check }) => check === "audit")?.rerun),
    bySeverity(run.outcomes).map(outcomeCard),
    auditEvidence(run),
    run.picture && picture(run),
    run.rounds.length > 0 && sideBySide(peersOf(run)),
  ];
}

function outcomeView(outcome) {
  const { problem, runs } = outcome, isAlone = runs.length === 1, isFirst = problem?.outcomes[0] === outcome;
  return [
    html("h2", { tabindex: -1 }, badge(outcome.status), ` ${outcome.check}, ${outcome.title}`),
    problem && html("p", null, html("b", null, "Cause: "), isFirst ? problem.title : link(problem.outcomes[0], problem.title)),
    outcomeText(outcome),
    isFirst && [html("p", null, html("b", null, "Next: "), problem.advice), command("Reproducer", problem.reproducer)],
    command("Run it again, from the folder where this ran", outcome.rerun),
    command("Link to this result", location.href.split("#")[0] + `#open=${outcome.id}`),
    isAlone && aboutRun(runs[0]),
    runs.map(crash),
    outcome.check === "audit" && isAlone && auditEvidence(runs[0]),
    sideBySide(isAlone ? peersOf(runs[0]) : runs),
  ];
}
