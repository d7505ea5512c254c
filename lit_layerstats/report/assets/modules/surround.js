// What stands around the charts: the title, the choice of steps, and the help.

import { allSteps, contents, currentRuns, runs, stepsOf } from "report/data.js";
import { button, faint, h, present, table } from "report/dom.js";
import { count } from "report/numbers.js";
import { isDark } from "report/theme.js";
import { chosen, chosenNumber, go, stepSpan } from "report/view.js";

export function header() {
  const steps = stepsOf(currentRuns);
  const facts =
    currentRuns.length === 1
      ? [runs[0].description, steps && `steps ${steps.join(" to ")}`, count(runs[0].samples, "sample")]
      : [];
  const theme = isDark() ? "light" : "dark";
  return [
    h("div", null, h("h1", null, contents.title), h("span", { class: "faint" }, present(facts).join(" · "))),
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
    { class: "row" },
    Object.keys(labels).map((key) => h("label", null, labels[key], inputs[key])),
    reset,
  );
}

export function showSteps() {
  [inputs.from.value, inputs.to.value, inputs.at.value] = [
    chosen("from") ?? stepSpan()[0],
    chosen("to") ?? stepSpan()[1],
    chosenNumber("at") ?? "",
  ];
}

export function footer() {
  const settings =
    currentRuns.length === 1 && runs[0].settings.length > 0 && table(["name", "value"], runs[0].settings);
  return [
    settings && h("details", null, h("summary", null, "Hyperparameters and versions"), settings),
    allSteps &&
      faint(
        "Drag across a chart to zoom all of them, and click to pin a step or open a row. With the keyboard, the arrows move along a chart, Enter ",
        "pins or opens, + and - zoom, and 0 shows all steps. A dashed line under ▼ is a finding. The address of this page keeps the view.",
      ),
  ];
}
