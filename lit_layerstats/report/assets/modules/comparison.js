// Several runs: where each parts from the baseline, what was set differently, and which of them are drawn.

import { contents, currentRuns, runs } from "report/data.js";
import { faint, h, link, table, toggle } from "report/dom.js";
import { lineStyle, swatch } from "report/theme.js";
import { drawnRuns, explore, go, isRatio } from "report/view.js";

function verdictOf(run) {
  const { lines, details, first } = run.comparison;
  function show() {
    const mode = first.hasRatio ? "ratio" : null;
    const shared = { run: [runs[0].name, run.name], mode, at: first.step, scale: null, from: null, to: null };
    if (first.source !== first.statistic)
      return explore({ ...shared, source: first.source, stat: first.statistic, scope: first.scope });
    go({ ...shared, scalar: first.source });
    document.getElementById("scalars").scrollIntoView();
  }
  return [
    h(
      "p",
      null,
      h("b", null, `${runs[0].name} (A) against ${run.name} (B). `),
      lines[0],
      first && link(`first ${run.name}`, "Show it", show),
    ),
    lines.length > 1 && h("p", null, lines.slice(1).join(" ")),
    details.length > 0 &&
      h(
        "details",
        null,
        h("summary", null, "More"),
        details.map((line) => faint(line)),
      ),
  ];
}

export function comparisonSection() {
  if (currentRuns.length < 2 && !contents.differing.length) return null;
  const compared = runs.filter((run) => run.comparison);
  const rows = contents.differing.map(([name, values]) => [name, ...values]);
  const settings = rows.length
    ? table(["set differently", ...runs.map((run) => run.name)], rows)
    : faint("No stored hyperparameter differs.");
  const some = `${compared.length} of the ${currentRuns.length - 1} other runs are compared with the first. Name fewer runs to compare others.`;
  return [
    h("h2", null, "What differs"),
    compared.map(verdictOf),
    compared.length < currentRuns.length - 1 && faint(some),
    settings,
  ];
}

export function runsSection() {
  if (runs.length < 2) return null;
  const shown = drawnRuns();
  const boxes = runs.map((run, place) => {
    const onchange = () =>
      go({ run: runs.filter((other) => shown.includes(other) !== (other === run)).map((other) => other.name) });
    const isOn = shown.includes(run);
    const box = h("input", {
      type: "checkbox",
      checked: isOn,
      disabled: isOn && shown.length === 1,
      onchange,
      "data-key": `run ${place}`,
    });
    return h(
      "label",
      null,
      box,
      " ",
      swatch(lineStyle(place)),
      run.name,
      run.isAbandoned && " (abandoned)",
      h("span", { class: "faint" }, run.description && ` ${run.description}`),
    );
  });
  const modes = [
    toggle("overlay", "Overlay", !isRatio(), () => go({ mode: null })),
    toggle("ratio", `Ratio to ${runs[0].name}`, isRatio(), () => go({ mode: "ratio" })),
  ];
  const lacking = shown.filter((run) => run !== runs[0] && !run.comparison?.ratios).map((run) => run.name);
  return [
    h("h2", null, `${shown.length} of ${runs.length} runs are drawn`),
    h("div", { class: "row chips" }, boxes),
    runs.some((run) => run.comparison?.ratios) && h("div", { class: "row" }, modes),
    isRatio() && lacking.length > 0 && faint(`There is no ratio for ${lacking.join(", ")}.`),
  ];
}
