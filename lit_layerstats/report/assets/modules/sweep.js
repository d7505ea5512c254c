// A sweep's scores by the number of shots, their gains over a baseline, and how far each layer has moved.

import { categoriesChart } from "report/categories.js";
import { contents, distinct } from "report/data.js";
import { faint, h } from "report/dom.js";
import { isPool } from "report/scopes.js";
import { lineStyle } from "report/theme.js";

const { sweep } = contents;
const tasksOf = (groups) => distinct(groups.map((group) => group.task));
const shotsOf = (groups) => distinct(groups.map((group) => group.k).sort((a, b) => a - b)).map((k) => `k=${k}`);
const find = (groups, task, shots) => groups.find((group) => group.task === task && `k=${group.k}` === shots);

// `estimateOf` gives the estimate for a line's name and a label, if there is one. `header` names the table's columns
// for the line, the label and the count. A line's place in `allNames` gives its style, which it keeps in every chart.
function estimatesChart({ header, names, allNames, labels, estimateOf, ...options }) {
  const pointOf = (estimate) =>
    estimate && { value: estimate.mean, interval: estimate.interval, remark: ` (${header[2]} = ${estimate.n})` };
  const lines = names.map((name) => ({
    name,
    style: lineStyle(allNames.indexOf(name)),
    points: labels.map((label) => pointOf(estimateOf(name, label))),
  }));
  function rowsAt(name, label) {
    const estimate = estimateOf(name, label);
    if (!estimate) return [];
    return [
      [name, label, estimate.n, estimate.mean, estimate.std, estimate.margin, ...(estimate.interval ?? [null, null])],
    ];
  }
  const numbers = () => [
    [...header, "mean", "std", "95% margin", "from", "to"],
    ...names.flatMap((name) => labels.flatMap((label) => rowsAt(name, label))),
  ];
  return categoriesChart({ ...options, labels, lines, isLog: false, numbers });
}

function scoreChart(metric) {
  const groups = sweep.filter((group) => metric in group.scores);
  return estimatesChart({
    title: `${metric} by shots`,
    header: ["task", "shots", "n"],
    names: tasksOf(groups),
    allNames: tasksOf(sweep),
    labels: shotsOf(groups),
    estimateOf: (task, shots) => find(groups, task, shots)?.scores[metric],
  });
}

// One for each kind of baseline.
function gainCharts(metric) {
  const paired = sweep.filter((group) => metric in group.gains);
  return distinct(paired.map((group) => group.baseline)).map((baseline) => {
    const groups = paired.filter((group) => group.baseline === baseline);
    return estimatesChart({
      title: `${metric} minus ${baseline}, paired`,
      header: ["task", "shots", "pairs"],
      names: tasksOf(groups),
      allNames: tasksOf(sweep),
      labels: shotsOf(groups),
      estimateOf: (task, shots) => find(groups, task, shots)?.gains[metric],
      levels: [["no gain", 0]],
      notes: [`Each cell is paired with the ${baseline} cell that trained on the same examples.`],
    });
  });
}

const layersOf = (group) => Object.keys(group.drift).filter((scope) => !isPool(scope));

function driftCharts() {
  const drifting = sweep.filter((group) => layersOf(group).length);
  return tasksOf(drifting).map((task) => {
    const groups = drifting.filter((group) => group.task === task);
    return estimatesChart({
      title: `${task}: drift by layer`,
      header: ["shots", "scope", "n"],
      names: shotsOf(groups),
      allNames: shotsOf(sweep),
      labels: distinct(groups.flatMap(layersOf)),
      estimateOf: (shots, scope) => find(groups, task, shots).drift[scope],
      notes: ["Drift is the distance from the starting weights, over their norm."],
    });
  });
}

export function sweepSection() {
  if (!sweep.length) return null;
  const metrics = distinct(sweep.flatMap((group) => Object.keys(group.scores)));
  const scores = metrics.map((metric) => [scoreChart(metric), gainCharts(metric)]);
  return [
    h("h2", null, "Sweep"),
    faint("Means over cells, with 95% intervals."),
    h("div", { class: "pair" }, scores, driftCharts()),
  ];
}
