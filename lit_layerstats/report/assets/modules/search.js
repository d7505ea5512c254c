// The search of the layers. It finds scopes, statistics, statistics of a scope, and logged numbers.

import { glossary, scopesAccountedFor, scopesOf, sourcesOf } from "report/data.js";
import { button, faint, h, present } from "report/dom.js";
import { scalarsNamed, showScalar } from "report/scalars.js";
import { inside, scopesNamed } from "report/scopes.js";
import { drawnStatistics, go } from "report/view.js";

const MOST_MATCHES = 200;

// The source stays if it has anything of the scope. Otherwise the page chooses one that has.
function showScope(scope, holders, source) {
  const held = scopesAccountedFor(holders, source);
  const isHeld = [scope, ...inside(scope)].some((name) => held.has(name));
  go(isHeld ? { scope } : { scope, source: null, stat: null, scale: null });
}

// Each match has a label, and a function that shows it.
function matchesOf(words, holders, shownSource) {
  const scopes = scopesNamed(words).map((scope) => ({
    label: scope,
    show: () => showScope(scope, holders, shownSource),
  }));
  const scalars = scalarsNamed(words).map((name) => ({ label: name, show: () => showScalar(name) }));
  const statistics = [];
  const both = [];
  for (const source of sourcesOf(holders)) {
    const measured = scopesOf(holders, source);
    for (const stat of drawnStatistics(source)) {
      const label = `${source} ${stat}`;
      const changes = { source, stat, scale: null };
      const rest = words.filter((word) => !label.toLowerCase().includes(word));
      if (!rest.length) {
        statistics.push({ label, show: () => go({ ...changes, scope: null }) });
      } else if (!scopes.length && rest.length < words.length) {
        for (const scope of scopesNamed(rest).filter((name) => measured.has(name))) {
          both.push({ label: `${label} of ${scope}`, show: () => go({ ...changes, scope }) });
        }
      }
    }
  }
  return [...scopes, ...statistics, ...(statistics.length ? [] : both), ...scalars];
}

function whyNone(words) {
  const names = [...Object.keys(glossary.sources), ...Object.keys(glossary.statistics)];
  const name = words.length === 1 && names.find((each) => each === words[0]);
  return name
    ? `The drawn runs have no ${name}. The monitor's "sources" argument says what is measured.`
    : "No layer, parameter, statistic or logged number has that name.";
}

// The field, and the element that shows its matches.
export function searchBox(holders, source) {
  const results = h("div", { class: "row chips", id: "matches" });
  function oninput({ target }) {
    const words = target.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = words.length ? matchesOf(words, holders, source) : [];
    results.replaceChildren(
      ...present([
        matches.slice(0, MOST_MATCHES).map(({ label, show }) => button(`match ${label}`, label, show)),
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
