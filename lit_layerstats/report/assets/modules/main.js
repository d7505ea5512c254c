// Builds each section, and again whenever a part of the view that it depends on has changed.

import { comparisonSection, runsSection } from "report/comparison.js";
import { allSteps } from "report/data.js";
import { fitTables } from "report/dom.js";
import { eventList } from "report/events.js";
import { drawFigures } from "report/figure.js";
import { layerChoices, layersShown } from "report/layers.js";
import { forgetRemovedPlots } from "report/plot.js";
import { afterClicks, keepingPlace, rebuild } from "report/rebuilding.js";
import { lossSection, scalarsSection } from "report/scalars.js";
import { footer, header, showSteps, stepControls } from "report/surround.js";
import { sweepSection } from "report/sweep.js";
import { darkness, isDark } from "report/theme.js";
import { verdictSection } from "report/verdict.js";
import { allChosen, followAddress, onChange } from "report/view.js";

const STEPS = ["from", "to", "at"];
const RUNS = ["run", "mode"];
const LAYERS = ["source", "stat", "scope", "scale", "finding", ...RUNS];
const sections = [
  ["header", header, []],
  ["verdict", verdictSection, ["finding", ...STEPS]],
  ["sweep", sweepSection, []],
  ["comparison", comparisonSection, []],
  ["footer", footer, []],
];
if (allSteps) {
  document.getElementById("steps").append(stepControls());
  sections.push(
    ["runs", runsSection, RUNS],
    ["events", eventList, RUNS],
    ["loss", lossSection, ["loss", ...RUNS, ...STEPS]],
    ["layer-choices", layerChoices, LAYERS],
    ["layer-charts", layersShown, [...LAYERS, ...STEPS]],
    ["scalars", scalarsSection, ["scalar", ...RUNS, ...STEPS]],
  );
}
document.getElementById("layers").hidden = !allSteps;
const built = new Map();

function render() {
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
  keepingPlace(() => {
    for (const [id, build, keys] of sections) {
      const state = JSON.stringify([innerWidth, isDark(), keys.map(allChosen)]);
      if (built.get(id) === state) continue;
      built.set(id, state);
      rebuild(document.getElementById(id), build);
    }
    forgetRemovedPlots();
    fitTables();
    drawFigures();
  });
}

onChange(afterClicks(render));
onChange(showSteps);
addEventListener("resize", render);
addEventListener("toggle", fitTables, { capture: true });
darkness.addEventListener("change", render);
render();
showSteps();
followAddress();
