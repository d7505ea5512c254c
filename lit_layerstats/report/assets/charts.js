"use strict";
// Each function gives the traces and layout of one chart.

const NONFINITE = "#e6194b";
const COLOURS = ["#2f6fd0", "#e8812b", "#2c9a62", "#9656c9", "#c9486f", "#1ba3b5", "#8a6d3b", "#98a11f", "#667"];

// Plotly reads tags in any text that it draws.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const isPool = (scope) => scope === "model" || scope.startsWith("global_");
const isLayer = (scope) => !isPool(scope) && /_\d+$/.test(scope);

function rowsOf(source, statistic, keep) {
  if (!(statistic in source.values)) return [];
  const all = new Float32Array(Uint8Array.from(atob(source.values[statistic]), (c) => c.charCodeAt(0)).buffer);
  const width = source.firstSteps.length;
  return source.scopes
    .map((scope, row) => ({ scope, values: Array.from(all.subarray(row * width, (row + 1) * width), (v) => (Number.isNaN(v) ? null : v)) }))
    .filter((row) => keep(row.scope));
}

function stepLabel(source, column) {
  const [first, last] = [source.firstSteps[column], source.lastSteps[column]];
  return first === last ? `step ${first}` : `steps ${first} to ${last}`;
}

function valueAxis(view, range) {
  const margin = range && (range[1] - range[0]) * 0.05 + 1e-9;
  return { title: { text: plain(view.label) }, type: view.log ? "log" : "linear", exponentformat: "e", minorloglabels: "complete", range: range && [range[0] - margin, range[1] + margin] };
}

function heatmap(run, source, view) {
  const shown = source.scopes.some((scope) => !isPool(scope)) ? (scope) => !isPool(scope) : isPool;
  const rows = rowsOf(source, view.statistic, shown);
  const y = rows.map((row) => plain(row.scope));
  const steps = source.firstSteps;
  const edges = [...steps.map((step, i) => (i ? (source.lastSteps[i - 1] + step) / 2 : step - 0.5)), source.lastSteps.at(-1) + 0.5];
  const [low, high] = view.range(shown) ?? [0, 1];
  const ticks = [0, 1, 2, 3, 4].map((i) => low + ((high - low) * i) / 4);
  const spoilt = rowsOf(source, "nonfinite_frac", shown);
  const traces = [{
    type: "heatmap", x: edges, y, z: rows.map((row) => row.values.map(view.scaled)), zmin: low, zmax: high,
    colorscale: "Viridis", hoverongaps: false, hovertemplate: "%{y}, %{text}<extra></extra>",
    text: rows.map((row) => row.values.map((value, i) => `${stepLabel(source, i)}: ${value?.toPrecision(4)}`)),
    colorbar: { thickness: 12, outlinewidth: 0, tickvals: ticks, ticktext: ticks.map((t) => Number((view.log ? 10 ** t : t).toPrecision(2)).toString()) },
  }];
  if (spoilt.some((row) => row.values.some((share) => share > 0))) {
    traces.push({
      type: "heatmap", name: "non-finite", x: edges, y, z: spoilt.map((row) => row.values.map((share) => (share > 0 ? share : null))),
      colorscale: [[0, NONFINITE], [1, NONFINITE]], showscale: false, hoverongaps: false,
      hovertemplate: "%{y}: %{z:.2%} non-finite<extra></extra>",
    });
  }
  const marked = run.findings.filter((finding) => y.includes(plain(finding.scope)));
  traces.push({
    mode: "markers", x: marked.map((f) => f.step), y: marked.map((f) => plain(f.scope)), text: marked.map((f) => plain(f.name)),
    marker: { symbol: "diamond", size: 13, color: "#fff", line: { color: "#111", width: 2 } }, cliponaxis: false,
    hovertemplate: "%{text} at step %{x}<extra></extra>",
  });
  const xaxis = { title: { text: "step" }, range: [edges[0], edges.at(-1)], showgrid: false };
  const yaxis = { type: "category", range: [-0.5, y.length - 0.5], showgrid: false };
  return [traces, { height: Math.min(760, 110 + 26 * y.length), showlegend: false, plot_bgcolor: "#e4e7ec", xaxis, yaxis }];
}

function curves(run, source, view) {
  const traces = rowsOf(source, view.statistic, isPool).map((row) => ({
    mode: row.values.length > 1 ? "lines" : "markers", x: source.lastSteps, y: row.values,
    name: plain(row.scope === "global_global" ? "hidden layers" : row.scope.replace("global_", "")),
  }));
  return [traces, { xaxis: { title: { text: "step" } }, yaxis: valueAxis(view, view.range(isPool)) }];
}

function profile(run, source, view) {
  const rows = rowsOf(source, view.statistic, isLayer);
  const usable = source.firstSteps.map((_, i) => i).filter((i) => rows.some((row) => row.values[i] !== null));
  const shades = ["#c3d7f2", "#8db4e8", "#4f8ad9", "#2259ad", "#0d2c5e"];
  const nearest = (step) => usable.find((i) => source.lastSteps[i] >= step);
  const [first, last] = [source.lastSteps[usable[0]], source.lastSteps[usable.at(-1)]];
  const columns = usable.length ? [...new Set(shades.map((_, i) => nearest(first + ((last - first) * i) / 4)))] : [];
  const traces = columns.map((column, i) => ({
    mode: rows.length > 30 ? "lines" : "lines+markers", name: stepLabel(source, column), line: { color: shades.at(i - columns.length) },
    x: rows.map((row) => plain(row.scope)), y: rows.map((row) => row.values[column]),
  }));
  return [traces, { xaxis: { type: "category", nticks: 12 }, yaxis: valueAxis(view, view.range(isLayer)) }];
}

function withIntervals(name, x, estimates) {
  const error_y = { array: estimates.map((e) => e.margin), thickness: 1.2 };
  return { mode: "lines+markers", name: plain(name), x, y: estimates.map((e) => e.mean), error_y };
}

function shotCurve(groups, metric) {
  const scored = groups.filter((group) => metric in group.scores);
  const traces = [...new Set(scored.map((group) => group.task))].map((task) => {
    const own = scored.filter((group) => group.task === task);
    return withIntervals(task, own.map((group) => group.k), own.map((group) => group.scores[metric]));
  });
  const xaxis = { title: { text: "shots of each class (k)" }, tickvals: scored.map((group) => group.k) };
  return [traces, { xaxis, yaxis: { title: { text: plain(metric) } } }];
}

function driftProfile(groups) {
  const traces = groups.map((group) => {
    const scopes = Object.keys(group.drift).filter((scope) => !isPool(scope));
    return withIntervals(`k=${group.k}`, scopes.map(plain), scopes.map((scope) => group.drift[scope]));
  });
  return [traces, { xaxis: { type: "category" }, yaxis: { title: { text: "drift" }, tickformat: ".2~%", rangemode: "tozero" } }];
}
