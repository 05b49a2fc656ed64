const curves = JSON.parse(document.getElementById("curves").textContent);
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const SYMBOLS = ["circle-open", "x-thin-open", "square-open", "diamond-open", "cross-thin-open"];

// Plotly reads a few tags in names.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function byRound(runs, metric) {
  const traces = runs.map((run, place) => ({
    name: asText(run.name), x: run.rounds, y: run[metric], mode: "lines+markers",
    line: { dash: DASHES[place % 5] }, marker: { symbol: SYMBOLS[place % 5], size: 9 },
  }));
  return { traces, x: "round", y: metric };
}

const CHARTS = {
  accuracy: (runs) => byRound(runs, "accuracy"),
  loss: (runs) => byRound(runs, "loss"),
  errors([run]) {
    const x = Object.keys(run.errors).map(Number);
    const y = Object.values(run.errors).map((ratio) => Math.max(ratio, 1e-3));
    const bound = { name: "bound", x: [0.5, x.at(-1) + 0.5], y: [1, 1], mode: "lines", line: { dash: "dash", color: "#1c2430" } };
    const error = { name: "error", x, y, mode: "lines+markers", line: { color: "#b3261e" } };
    return { traces: [error, bound], x: "round", y: "audit error ÷ bound", scale: "log" };
  },
  weights([run]) {
    const x = run.clients?.map((client) => asText(String(client)));
    const traces = [
      { name: "expected", x, y: run.expected, type: "bar", marker: { color: "#7f93ab" } },
      { name: "found", x, y: run.found, type: "bar", marker: { color: "#b3261e", pattern: { shape: "/" } } },
    ];
    return { traces, x: "client", y: "weight in the aggregate", xScale: "category" };
  },
};

function draw(element) {
  const chart = CHARTS[element.dataset.chart](element.dataset.runs.split(" ").map((id) => curves[id]));
  const points = Math.max(...chart.traces.map((trace) => trace.y.length));
  Plotly.newPlot(element, chart.traces, {
    margin: { t: 30, r: 10, b: 40, l: 60 }, showlegend: true, legend: { orientation: "h", y: 1.15 },
    paper_bgcolor: "rgba(0,0,0,0)",
    xaxis: { title: { text: chart.x }, type: chart.xScale ?? "linear", dtick: Math.max(1, Math.ceil(points / 12)) },
    yaxis: { title: { text: chart.y }, type: chart.scale ?? "linear", exponentformat: "power" },
  }, { displayModeBar: false });
}

const inView = new IntersectionObserver((entries) => {
  for (const entry of entries.filter((entry) => entry.isIntersecting)) {
    inView.unobserve(entry.target);
    draw(entry.target);
  }
}, { rootMargin: "600px" });
document.querySelectorAll(".chart").forEach((element) => inView.observe(element));

for (const button of document.querySelectorAll("#grid button")) {
  button.addEventListener("click", () => {
    const detail = button.closest("tr").nextElementSibling;
    detail.hidden = !detail.hidden;
    button.setAttribute("aria-expanded", !detail.hidden);
  });
}

document.getElementById("grid").addEventListener("input", () => {
  const words = document.getElementById("filter").value.toLowerCase().split(" ");
  const onlyFailures = document.getElementById("only-failures").checked;
  for (const row of document.querySelectorAll("#grid tbody")) {
    row.hidden = !words.every((word) => row.dataset.label.includes(word)) || (onlyFailures && row.dataset.status !== "FAIL");
  }
});
