// Several runs: where each parts from the baseline, what was set differently, and which of them are drawn.

import { contents, currentRuns, failedFirst, runs, scalarOf, seriesOf } from "report/data.js";
import { faint, h, link, table, toggle, withCode } from "report/dom.js";
import { count } from "report/numbers.js";
import { showScalar } from "report/scalars.js";
import { lineStyle, swatch } from "report/theme.js";
import { drawnRuns, explore, go, isRatio, stepsAround } from "report/view.js";

// The verdicts on further runs are folded, or they would push the charts far down the page.
const MOST_UNFOLDED = 3;
const [baseline] = runs;

// Draws the two runs around the step at which they part, since later differences would dwarf the first.
function showParting(run) {
  const { step, source, scope, statistic, hasRatio } = run.comparison.first;
  const isScalar = source === statistic;
  const read = (holder) => (isScalar ? scalarOf(holder, source) : seriesOf(holder, source, statistic, scope));
  const series = hasRatio ? read(run.comparison.ratios) : (read(baseline) ?? read(run));
  const changes = {
    run: [baseline.name, run.name],
    mode: hasRatio ? "ratio" : null,
    at: step,
    scale: null,
    ...(series ? stepsAround(series, step) : { from: null, to: null }),
  };
  if (isScalar) showScalar(source, changes);
  else explore({ ...changes, source, stat: statistic, scope });
}

function verdictOf(run) {
  const { lines, details, first } = run.comparison;
  const [headline, ...advice] = lines;
  const pair = h("b", null, `${baseline.name} (A) against ${run.name} (B). `);
  const more = h(
    "details",
    null,
    h("summary", { "data-key": `more ${run.name}` }, "More"),
    details.map((line) => faint(withCode(line))),
  );
  return [
    h("p", null, pair, withCode(headline), first && link(`first ${run.name}`, "Show it", () => showParting(run))),
    advice.length > 0 && h("p", null, withCode(advice.join(" "))),
    details.length > 0 && more,
  ];
}

function verdictsOf(compared) {
  const verdicts = compared.map(verdictOf);
  if (verdicts.length <= MOST_UNFOLDED + 1) return verdicts;
  const folded = verdicts.splice(MOST_UNFOLDED);
  return [verdicts, h("details", null, h("summary", null, count(folded.length, "more comparison")), folded)];
}

function noteOnUncompared(compared) {
  const others = currentRuns.length - 1;
  if (compared === others) return null;
  if (!compared) return faint("A sweep's runs are compared on request: give the folders of two cells, or of more.");
  return faint(`${compared} of the ${others} other runs are compared with the first. Name the runs to compare others.`);
}

// The runs or the settings, whichever are more, go down the page.
function settingsTable() {
  const { differing } = contents;
  if (!differing.length) return faint("No stored hyperparameter differs.");
  if (differing.length >= runs.length) {
    const rows = differing.map(([names, values]) => [names, ...values]);
    return table(["set differently", ...runs.map((run) => run.name)], rows);
  }
  const rows = runs.map((run, i) => [run.name, ...differing.map(([, values]) => values[i])]);
  return table(["run", ...differing.map(([names]) => names)], rows);
}

export function comparisonSection() {
  if (currentRuns.length < 2 && !contents.differing.length) return null;
  const compared = runs.filter((run) => run.comparison);
  return [h("h2", null, "What differs"), verdictsOf(compared), noteOnUncompared(compared.length), settingsTable()];
}

export function runsSection() {
  if (runs.length < 2) return null;
  const shown = drawnRuns();
  const boxes = failedFirst(runs).map((run) => {
    const place = runs.indexOf(run);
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
      run.hasFailed && h("span", { class: "mark bad", role: "img", "aria-label": "failed" }, "✕ "),
      run.name,
      run.isAbandoned && " (abandoned)",
      h("span", { class: "faint" }, run.description && ` ${run.description}`),
    );
  });
  const modes = [
    toggle("overlay", "Overlay", !isRatio(), () => go({ mode: null })),
    toggle("ratio", `Ratio to ${baseline.name}`, isRatio(), () => go({ mode: "ratio" })),
  ];
  const lacking = shown.filter((run) => run !== baseline && !run.comparison?.ratios).map((run) => run.name);
  return [
    h("h2", null, `${shown.length} of ${runs.length} runs are drawn`),
    h("div", { class: "row chips" }, boxes),
    runs.some((run) => run.comparison?.ratios) && h("div", { class: "row" }, modes),
    isRatio() && lacking.length > 0 && faint(`There is no ratio for ${lacking.join(", ")}.`),
  ];
}
