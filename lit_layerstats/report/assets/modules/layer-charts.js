// The charts of one source and statistic, for a scope and what lies inside it or beside it.

import { ABSENCES, hasSamples, ratiosWithAbsences, runs, seriesOf, withAbsences } from "report/data.js";
import { h, present } from "report/dom.js";
import { eventsOf } from "report/events.js";
import { heatmap, scaleOfRows } from "report/heatmap.js";
import { histogramChart } from "report/histogram.js";
import { linesChart, peersOf } from "report/lines.js";
import { profileChart } from "report/profile.js";
import { alike, inside, isPool, meaningOf, pools, shortLabels, someOf } from "report/scopes.js";
import { lineStyle } from "report/theme.js";
import { chosenNumber, drawn, go, isRatio, stepSpan } from "report/view.js";

const MOST_NAMED = 8;
const ofRun = ({ name }) => (runs.length > 1 ? ` of ${name}` : "");

// A function that gives a scope's series, or null.
function readerOf({ run, holder }, source, statistic) {
  const absent = ABSENCES.get(source);
  function read(scope) {
    if (!absent) return seriesOf(holder, source, statistic, scope);
    return (isRatio() ? ratiosWithAbsences : withAbsences)(run, source, statistic, scope, absent);
  }
  const kept = new Map();
  return (scope) => {
    if (!kept.has(scope)) kept.set(scope, read(scope));
    return kept.get(scope);
  };
}

// Null if no drawn run has anything to show.
export function layerCharts({ source, statistic, scope, isLog, what }) {
  const shown = drawn().map((each) => ({ ...each, read: readerOf(each, source, statistic) }));
  const isMeasured = (name) => shown.some(({ read }) => read(name) && hasSamples(read(name)));
  const isShown = (name) => isMeasured(name) || shown.some(({ read }) => read(name)?.absences);
  const own = scope === null ? pools().filter(isMeasured) : [scope].filter(isShown);
  const children = inside(scope).filter(isShown);
  if (!own.length && !children.length) return null;
  const beside = scope === null || isPool(scope) || !own.length ? children : alike(scope).filter(isShown);
  const measured = children.filter(isMeasured);
  const name = scope ?? "the model";
  const marks = shown.flatMap(({ run }) => run.findings);

  // With nothing measured inside it, a scope is shown among those like it.
  const isInside = measured.length > 0 || !own.length;
  const heatmaps = heatmapsOf(shown, isInside ? children : beside, {
    title: `${what} ${isInside ? "inside" : "beside"} ${name}`,
    isLog,
    open: (row, at) => go({ source, stat: statistic, scope: row, at }),
  });

  const first = own[0] ?? measured[0] ?? children[0];
  const curves = linesChart({
    title: `${what} of ${shown.length > 1 ? first : name + ofRun(shown[0])}`,
    isLog,
    marks,
    note: scope === null && noteOnPools(shown.length > 1 ? [first] : own),
    ...(shown.length > 1
      ? overlaid(shown, first)
      : ofOneRun(shown[0].read, scope, own.length ? own : [first], measured, beside.filter(isMeasured))),
  });

  const labels = shortLabels(beside);
  const profile =
    beside.length > 1 &&
    profileChart({
      title: what,
      scopes: beside,
      labels,
      groups: shown.map((each) => ({
        name: runs.length > 1 ? each.name : `${source} ${statistic}`,
        style: lineStyle(each.place),
        series: beside.map(each.read),
      })),
      isLog,
      step: chosenNumber("at") ?? Math.min(marks[0]?.step ?? Infinity, stepSpan()[1]),
      ringed: [labels[beside.indexOf(scope)]],
    });

  const histograms = shown.map((each) => histogramOf(each, source, scope === null ? own : [scope]));
  return h("div", null, scope === null ? [heatmaps, curves] : [curves, heatmaps], histograms, profile);
}

// One component's pool is explained, and stands for the others.
function noteOnPools(scopes) {
  const component = scopes.find((scope) => scope.startsWith("global_") && scope !== "global_global");
  const explained = scopes.filter((scope) => scope === "global_global" || scope === component);
  return explained.map((scope) => `${scope} is ${meaningOf(scope)}.`).join(" ");
}

// One for each run, all on one scale.
function heatmapsOf(shown, scopes, { title, isLog, open }) {
  if (scopes.length < 2) return null;
  const labels = shortLabels(scopes);
  const rowsByRun = shown.map(({ read }) =>
    present(scopes.map((scope, i) => read(scope) && { ...read(scope), label: labels[i] })),
  );
  const scale = scaleOfRows(rowsByRun.flat(), isLog);
  return shown.map((each, n) => {
    const marked = { marks: each.run.findings, events: eventsOf([each.run]) };
    const rows = rowsByRun[n];
    return rows.length > 0 && heatmap({ title: title + ofRun(each), rows, scale, open, ...marked });
  });
}

// Of the first of `scopes` that has one.
function histogramOf(each, source, scopes) {
  const { histograms } = each.holder;
  const kept = histograms?.series.filter((series) => series.source === source) ?? [];
  const series = scopes.map((scope) => kept.find((other) => other.scope === scope)).find(Boolean);
  if (!series) return null;
  const title = `histogram of ${source} in ${series.scope}${ofRun(each)}`;
  return histogramChart({ title, histograms, series, marks: each.run.findings, events: eventsOf([each.run]) });
}

function overlaid(shown, scope) {
  const lines = shown.map(({ read, name, place }) => read(scope) && { ...read(scope), name, style: lineStyle(place) });
  return { lines: present(lines) };
}

// A few scopes get a line each with their names. Many stand in grey behind the chosen one.
function ofOneRun(read, scope, own, children, beside) {
  const together = scope === null && isPool(own[0]) ? own : [...new Set([...own, ...children])];
  const isFew = together.length <= MOST_NAMED || scope === null;
  const named = isFew ? someOf(together, 2 * MOST_NAMED) : together.slice(0, 1);
  const others = (children.length ? together : beside).filter((name) => !named.includes(name));
  const { peers, peersLabel } = peersOf(others, read);
  return {
    lines: [...named.map((name, i) => ({ ...read(name), style: lineStyle(i) })), ...peers],
    peersLabel: `${peersLabel} ${children.length ? "inside" : "like it"}`,
  };
}
