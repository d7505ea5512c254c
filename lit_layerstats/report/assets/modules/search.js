// The search of the layers. It finds scopes, statistics, and statistics of a scope.

import { glossary, scopesOf, sourcesOf } from "report/data.js";
import { button, faint, h, present } from "report/dom.js";
import { scopesNamed } from "report/scopes.js";
import { drawnStatistics, go } from "report/view.js";

const MOST_MATCHES = 200;

// Each match has a label, and the changes of the view that show it.
function matchesOf(words, holders) {
  const scopes = scopesNamed(words).map((scope) => ({ label: scope, changes: { scope } }));
  const statistics = [];
  const both = [];
  for (const source of sourcesOf(holders)) {
    const measured = scopesOf(holders, source);
    for (const stat of drawnStatistics(source)) {
      const label = `${source} ${stat}`;
      const changes = { source, stat, scale: null };
      const rest = words.filter((word) => !label.toLowerCase().includes(word));
      if (!rest.length) {
        statistics.push({ label, changes: { ...changes, scope: null } });
      } else if (!scopes.length && rest.length < words.length) {
        for (const scope of scopesNamed(rest).filter((name) => measured.has(name))) {
          both.push({ label: `${label} of ${scope}`, changes: { ...changes, scope } });
        }
      }
    }
  }
  return [...scopes, ...statistics, ...(statistics.length ? [] : both)];
}

function whyNone(words) {
  const names = [...Object.keys(glossary.sources), ...Object.keys(glossary.statistics)];
  const name = words.length === 1 && names.find((each) => each === words[0]);
  return name
    ? `The drawn runs have no ${name}. The monitor's "sources" argument says what is measured.`
    : "No layer, parameter or statistic has that name.";
}

// The field, and the element that shows its matches.
export function searchBox(holders) {
  const results = h("div", { class: "row chips", id: "matches" });
  function oninput({ target }) {
    const words = target.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = words.length ? matchesOf(words, holders) : [];
    results.replaceChildren(
      ...present([
        matches.slice(0, MOST_MATCHES).map(({ label, changes }) => button(`match ${label}`, label, () => go(changes))),
        matches.length > MOST_MATCHES && faint(`and ${matches.length - MOST_MATCHES} more`),
        words.length > 0 && !matches.length && faint(whyNone(words)),
      ]),
    );
  }
  function onkeydown({ key }) {
    if (key === "Enter") results.querySelector("button")?.click();
  }
  const field = h("input", {
    type: "search",
    id: "search",
    "data-key": "search",
    "aria-label": "Search",
    placeholder: "Search layers, parameters and statistics",
    oninput,
    onkeydown,
  });
  return [field, results];
}
