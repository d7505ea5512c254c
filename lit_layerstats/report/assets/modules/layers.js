// The section in which the reader chooses a source, a statistic and a scope.

import { distinct, glossary, scopesAccountedFor, scopesOf, sourcesOf } from "report/data.js";
import { button, faint, h, link, select, toggle } from "report/dom.js";
import { layerCharts } from "report/layer-charts.js";
import { inside, isPlace, isPool, known, meaningOf, pools, shortLabels, trailOf } from "report/scopes.js";
import { searchBox } from "report/search.js";
import { chosenFinding } from "report/verdict.js";
import { chosen, drawn, drawnStatistics, go, isRatio } from "report/view.js";

const MOST_CHIPS = 200;
const firstOf = (choices, ...wishes) => wishes.find((wish) => choices.includes(wish)) ?? choices[0];

// What the view asks for, with a default for whatever it leaves open or the drawn runs lack.
function choices() {
  const holders = drawn().map(({ holder }) => holder);
  const sources = sourcesOf(holders);
  const scope = isPlace(chosen("scope")) ? chosen("scope") : null;
  const wanted = [scope, ...inside(scope)];
  const fitting = sources.filter((own) => wanted.some(Set.prototype.has, scopesOf(holders, own)));
  const cited = chosenFinding()?.finding.chart?.statistic?.source;
  const preferred = ["act", "update", "weight"].includes(cited) ? cited : "grad";
  const source = sources.includes(chosen("source"))
    ? chosen("source")
    : firstOf(fitting.length ? fitting : sources, preferred, "grad");
  const statistics = drawnStatistics(source);
  const statistic = firstOf(statistics, chosen("stat"), "ratio", "rms");
  const isLog = chosen("scale") ? chosen("scale") === "log" : glossary.magnitudes.includes(statistic);
  return { holders, sources, fitting, source, statistics, statistic, scope, isLog };
}

function navigation(scope, shown) {
  const trail = scope === null ? [] : trailOf(scope);
  const crumbs = trail.map((own, i) => [
    "›",
    link(`scope ${own}`, i ? own.slice(trail[i - 1].length + 1) : own, () => go({ scope: own })),
  ]);
  const reached = new Set([...shown].flatMap(trailOf));
  const oneDown = (name) => (scope === null || isPool(scope) ? name : trailOf(name)[trail.length]);
  const below = [...inside(scope).map(oneDown), ...(scope === null ? pools() : [])];
  const children = distinct(below).filter((name) => reached.has(name));
  const labels = shortLabels(children);
  const chipOf = (name, i) => button(`scope ${name}`, labels[i], () => go({ scope: name }), { title: meaningOf(name) });
  const description = scope && (meaningOf(scope) ?? known.get(scope)?.path);
  return h(
    "div",
    { class: "navigation" },
    h(
      "div",
      { class: "row", id: "trail" },
      link("scope", "Whole model", () => go({ scope: null })),
      crumbs,
      description && h("span", { class: "faint" }, description),
    ),
    h(
      "div",
      { class: "row chips", id: "inside" },
      children.slice(0, MOST_CHIPS).map(chipOf),
      children.length > MOST_CHIPS && faint(`and ${children.length - MOST_CHIPS} more: search for them`),
    ),
  );
}

export function layerChoices() {
  const { holders, sources, source, statistics, statistic, scope, isLog } = choices();
  const heading = h("h2", null, "Layers");
  if (!sources.length) return [heading, faint("The drawn runs have no sample to show.")];
  const [field, matches] = searchBox(holders, source);
  const sourceList = select("source", sources, source, (own) => go({ source: own, scale: null }));
  const statisticList = select("statistic", statistics, statistic, (stat) => go({ source, stat, scale: null }));
  const meaning = (name, text) => text && h("span", null, h("b", null, name), `: ${text} `);
  return [
    h(
      "div",
      { class: "row choices" },
      heading,
      h("label", null, h("span", null, "Source "), sourceList),
      h("label", null, h("span", null, "Statistic "), statisticList),
      field,
      toggle("scale", "Log scale", isLog, () => go({ scale: isLog ? "linear" : "log" })),
    ),
    matches,
    h(
      "p",
      { class: "faint", id: "meanings" },
      meaning(source, glossary.sources[source] ?? glossary.optimizerState),
      meaning(statistic, glossary.statistics[statistic]),
    ),
    navigation(scope, scopesAccountedFor(holders, source)),
  ];
}

export function layersShown() {
  const { sources, fitting, source, statistic, scope, isLog } = choices();
  if (!sources.length) return null;
  const what = `${source} ${statistic}${isRatio() ? ", as a ratio," : ""}`;
  const elsewhere = fitting.map((own) =>
    link(`source ${own}`, own, () => go({ source: own, stat: null, scale: null })),
  );
  const missing = `There is no ${source} ${statistic} for ${scope ?? "the model"}.`;
  return (
    layerCharts({ source, statistic, scope, isLog, what }) ??
    h("p", null, missing, elsewhere.length > 0 && [" It has ", elsewhere])
  );
}
