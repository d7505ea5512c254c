// What stands around the charts: the title, the choice of steps, and the help.

import { allSteps, contents, currentRuns, runs, stepsOf } from "report/data.js";
import { button, faint, h, present, table } from "report/dom.js";
import { count } from "report/numbers.js";
import { isDark } from "report/theme.js";
import { chosen, chosenNumber, go, saveWithView, stepSpan } from "report/view.js";

export function header() {
  const steps = stepsOf(currentRuns);
  const facts =
    currentRuns.length === 1
      ? [runs[0].description, steps && `steps ${steps.join(" to ")}`, count(runs[0].samples, "sample")]
      : [];
  const theme = isDark() ? "light" : "dark";
  return [
    h("h1", null, contents.title),
    h("span", { class: "faint stretch facts" }, present(facts).join(" · ")),
    button("save", "Save this view", saveWithView, { title: "Saves the report as a file that opens on this view" }),
    button("theme", isDark() ? "Light" : "Dark", () => go({ theme }), { "aria-label": `Use the ${theme} theme` }),
  ];
}

// The controls stay in place while their values change, so that tabbing from one to the next keeps the focus.
const inputs = Object.fromEntries(
  ["from", "to", "at"].map((key) => [
    key,
    h("input", { type: "number", id: key, onchange: ({ target }) => go({ [key]: target.value || null }) }),
  ]),
);
const reset = button("reset", "Reset", () => go({ from: null, to: null, at: null }));

export function stepControls() {
  const labels = { from: "Steps ", to: "to ", at: "Pin " };
  return h(
    "div",
    { class: "row", style: `--digits: ${String(allSteps[1]).length}` },
    Object.keys(labels).map((key) => h("label", null, labels[key], inputs[key])),
    reset,
  );
}

export function showSteps() {
  if (!allSteps) return;
  inputs.from.value = chosen("from") ?? stepSpan()[0];
  inputs.to.value = chosen("to") ?? stepSpan()[1];
  inputs.at.value = chosenNumber("at") ?? "";
}

const HELP = [
  "Drag across a chart to zoom all of them. Click to pin a step or to open a row. A dashed line under ▼ is a finding.",
  "By touch, tap to read a value, and tap again to pin or open. Drag sideways or pinch to zoom.",
  "On a chart, the arrow keys read values, and N and P go to the next and the previous mark. Enter pins or opens, + and - zoom, and 0 shows all steps.",
];

export function footer() {
  const settings =
    currentRuns.length === 1 && runs[0].settings.length > 0 && table(["name", "value"], runs[0].settings);
  return [
    settings && h("details", null, h("summary", null, "Hyperparameters and versions"), settings),
    allSteps && HELP.map((text) => faint(text)),
  ];
}
