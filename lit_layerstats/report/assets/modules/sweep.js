// A sweep's scores by the number of shots, and how far each layer has moved.

import { categoriesChart } from "report/categories.js";
import { contents, distinct } from "report/data.js";
import { faint, h } from "report/dom.js";
import { lineStyle } from "report/theme.js";

// `estimateOf` gives the estimate for a line's name and a label, if there is one.
function chart(title, header, names, labels, estimateOf) {
  const points = names.map((name) => labels.map((label) => estimateOf(name, label)));
  const lines = names.map((name, n) => ({
    name,
    style: lineStyle(n),
    points: points[n].map((own) => own && { value: own.mean, interval: own.interval, remark: ` (n = ${own.n})` }),
  }));
  const rows = names.flatMap((name, n) =>
    points[n].flatMap((own, i) =>
      own ? [[name, labels[i], own.n, own.mean, own.std, own.margin, ...(own.interval ?? [null, null])]] : [],
    ),
  );
  return categoriesChart({
    title,
    labels,
    lines,
    isLog: false,
    numbers: () => [[...header, "n", "mean", "std", "95% margin", "from", "to"], ...rows],
  });
}

const shotsOf = (groups) => distinct(groups.map((group) => group.k).sort((a, b) => a - b)).map((k) => `k=${k}`);
const find = (task, shots) => contents.sweep.find((group) => group.task === task && `k=${group.k}` === shots);

export function sweepSection() {
  const { sweep } = contents;
  if (!sweep.length) return null;
  const curves = distinct(sweep.flatMap((group) => Object.keys(group.scores))).map((metric) => {
    const scored = sweep.filter((group) => metric in group.scores);
    const tasks = distinct(scored.map((group) => group.task));
    return chart(
      `${metric} by shots`,
      ["task", "shots"],
      tasks,
      shotsOf(scored),
      (task, shots) => find(task, shots)?.scores[metric],
    );
  });
  const layersOf = (group) =>
    Object.keys(group.drift).filter((scope) => scope !== "model" && !scope.startsWith("global_"));
  const drifting = sweep.filter((group) => layersOf(group).length);
  const drifts = distinct(drifting.map((group) => group.task)).map((task) => {
    const own = drifting.filter((group) => group.task === task);
    return chart(
      `${task}: drift by layer`,
      ["shots", "scope"],
      shotsOf(own),
      distinct(own.flatMap(layersOf)),
      (shots, scope) => find(task, shots).drift[scope],
    );
  });
  return [
    h("h2", null, "Sweep"),
    faint("Means over cells, with 95% intervals. Drift is the distance from the starting weights, over their norm."),
    h("div", { class: "pair" }, curves, drifts),
  ];
}
