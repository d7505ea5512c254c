// The page: its controls, and which charts they show.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const shownRuns = new Set([...data.runs].sort((a, b) => b.findings.length - a.findings.length).slice(0, 4));

function fill(container, charts) {
  container.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  container.replaceChildren();
  // All figures stand before any is drawn, so that each knows its width.
  const places = charts.map(([caption]) => {
    const figure = container.appendChild(document.createElement("figure"));
    figure.appendChild(document.createElement("figcaption")).textContent = caption;
    return figure.appendChild(document.createElement("div"));
  });
  charts.forEach(([, chart], i) => {
    if (!chart) return;
    const [traces, layout] = chart;
    const shared = { height: 290, margin: { t: 10, r: 10, b: 45, l: 60 }, font: { family: "system-ui, sans-serif" }, colorway: COLOURS, showlegend: true };
    for (const axis of [layout.xaxis, layout.yaxis]) Object.assign(axis, { automargin: true, zeroline: false });
    Plotly.newPlot(places[i], traces, { ...shared, ...layout }, { responsive: true, displaylogo: false });
  });
}

function offer(select, choices, ...preferred) {
  select.replaceChildren(...[...new Set(choices)].map((choice) => new Option(choice, choice)));
  select.value = preferred.find((choice) => choices.includes(choice)) ?? choices[0];
}

function offerStatistics() {
  const source = byId("source").value;
  const names = data.runs.flatMap((run) => Object.keys(run.sources[source]?.values ?? {}));
  offer(byId("statistic"), names, byId("statistic").value || (source === "update" ? "ratio" : ""), "rms");
}

function drawHistory() {
  const [source, statistic, log] = [byId("source").value, byId("statistic").value, byId("log").checked];
  const runs = data.runs.filter((run) => shownRuns.has(run));
  const sources = runs.map((run) => run.sources[source]).filter(Boolean);
  const scaled = (value) => (!log || value === null ? value : value > 0 ? Math.log10(value) : null);
  // Runs side by side share their scales.
  const range = (keep) => {
    const values = sources.flatMap((s) => rowsOf(s, statistic, keep)).flatMap((row) => row.values.map(scaled)).filter((v) => v !== null);
    return values.length ? values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]) : undefined;
  };
  const view = { statistic, log, scaled, range, label: `${source} ${statistic}` };
  const isThinned = sources.some((s) => s.firstSteps[0] !== s.lastSteps[0]);
  byId("legend").textContent = `Red is non-finite, grey is ${log ? "zero or " : ""}not measured, and a diamond is a finding.`
    + (isThinned ? " A column stands for several samples, and shows the one that stands out most." : "");
  byId("lines").className = runs.length > 1 ? "several" : "";
  for (const [id, chart] of [["heatmaps", heatmap], ["curves", curves], ["profiles", profile]]) {
    fill(byId(id), runs.map((run) => {
      const has = statistic in (run.sources[source]?.values ?? {});
      return has ? [data.runs.length > 1 ? run.name : view.label, chart(run, run.sources[source], view)] : [`${run.name} has no ${view.label}`];
    }));
  }
}

function startHistory() {
  byId("history").hidden = false;
  const finding = data.runs.flatMap((run) => run.findings)[0];
  offer(byId("source"), data.runs.flatMap((run) => Object.keys(run.sources)), finding?.source, "grad");
  offerStatistics();
  byId("runs").hidden = data.runs.length < 2;
  for (const run of data.runs) {
    const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: shownRuns.has(run) });
    box.onchange = () => (box.checked ? shownRuns.add(run) : shownRuns.delete(run));
    byId("runs").appendChild(document.createElement("label")).append(box, " ", run.name);
  }
  byId("controls").onchange = ({ target }) => {
    if (target.id === "source") offerStatistics();
    if (target.tagName === "SELECT") byId("log").checked = !data.signed.includes(byId("statistic").value);
    drawHistory();
  };
  drawHistory();
}

function drawSweep() {
  byId("sweep").hidden = false;
  const metrics = [...new Set(data.sweep.flatMap((group) => Object.keys(group.scores)))];
  const drifting = data.sweep.filter((group) => Object.keys(group.drift).length);
  fill(byId("sweep-charts"), [
    ...metrics.map((metric) => [`${metric} by k`, shotCurve(data.sweep, metric)]),
    ...[...new Set(drifting.map((group) => group.task))].map((task) => [`${task}: drift by layer`, driftProfile(drifting.filter((group) => group.task === task))]),
  ]);
}

if (data.runs.some((run) => Object.keys(run.sources).length)) startHistory();
if (data.sweep.length) drawSweep();
