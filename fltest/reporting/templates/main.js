// Links the data up, and shows what the address asks for.

const views = new Map(); // by id, which stays the same when the report is made again

for (const run of data.runs) {
  const knobs = data.knobs.map((name, place) => `${name}=${run.knobs[place]}`).join(" ");
  const facts = [run.name, run.framework, run.implementation, run.aggregation, run.id, run.label, knobs];
  Object.assign(run, { outcomes: [], text: ` ${facts.join(" ")} `.toLowerCase() });
  views.set(run.id, () => runView(run));
}
for (const setting of data.settings) {
  setting.runs = setting.runs.map((place) => Object.assign(data.runs[place], { setting }));
}
for (const outcome of data.outcomes) {
  outcome.blamed = (outcome.blamed ?? outcome.runs).map((place) => data.runs[place]);
  outcome.runs = outcome.runs.map((place) => data.runs[place]);
  outcome.text = `${outcome.check} `;
  outcome.id = `${outcome.check}-${outcome.runs[0].id}`;
  for (let repeat = 2; views.has(outcome.id); repeat++) outcome.id = `${outcome.check}-${outcome.runs[0].id}-${repeat}`;
  views.set(outcome.id, () => outcomeView(outcome));
  if (outcome.takesIds) outcome.rerun += outcome.runs.map((run) => run.id).join(" ");
  for (const run of outcome.runs) {
    run.outcomes.push(outcome);
    if (outcome.check === "parity") run.parity = outcome;
  }
}
for (const problem of data.problems) {
  for (const list of ["outcomes", "consequences"]) {
    problem[list] = problem[list].map((place) => data.outcomes[place]);
    for (const outcome of problem[list]) Object.assign(outcome, { problem, text: `${outcome.text}${problem.title.toLowerCase()} ` });
  }
}

const [filter, onlyFailures, sections, detail] = ["filter", "only-failures", "sections", "detail"].map((id) => document.getElementById(id));
let drawnFor = null, lastOpened = null, scrolled = 0;

// The overview stays in the page while a result is open, so that Back finds it as it was left.
function drawOverview() {
  if (drawnFor === (drawnFor = address({ open: null }))) return;
  const focused = document.activeElement.id;
  const offsets = [...sections.querySelectorAll(".scroll")].map(({ id, scrollLeft }) => [id, scrollLeft]);
  sections.replaceChildren();
  fill(sections, null, overview());
  for (const [id, offset] of offsets) document.getElementById(id)?.scrollTo(offset, 0);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

function show() {
  const id = state().get("open");
  filter.value = state().get("q") ?? "";
  onlyFailures.checked = state().has("failures");
  if (id && detail.hidden) [lastOpened, scrolled] = [document.activeElement, scrollY];
  const isReturning = !id && !detail.hidden;
  document.getElementById("overview").hidden = Boolean(id);
  detail.hidden = !id;
  detail.replaceChildren();
  if (id) {
    const missing = () => html("h2", { tabindex: -1 }, "This report has no such result");
    fill(detail, null, [html("p", null, html("a", { href: address({ open: null }) }, "← Overview")), (views.get(id) ?? missing)()]);
    detail.querySelector("h2").focus({ preventScroll: true });
    scrollTo(0, 0);
    return;
  }
  drawOverview();
  if (isReturning) {
    lastOpened?.focus({ preventScroll: true });
    scrollTo(0, scrolled);
  }
}

function change(changes) {
  history.replaceState(null, "", address(changes));
  show();
}

Object.assign(document.getElementById("filters"), {
  oninput: () => change({ q: filter.value, failures: onlyFailures.checked && "1" }),
  onsubmit: (event) => event.preventDefault(),
});
addEventListener("hashchange", show);
show();
