// The charts that show why a finding was made.

import { glossary, scalarOf, seriesOf, withAbsences } from "report/data.js";
import { faint, h, link, present } from "report/dom.js";
import { eventsOf } from "report/events.js";
import { evidenceChart } from "report/evidence.js";
import { linesChart, peersOf } from "report/lines.js";
import { profileChart } from "report/profile.js";
import { isScalarLog } from "report/scalars.js";
import { alike, inside, isPool, shortLabels } from "report/scopes.js";
import { lineStyle } from "report/theme.js";
import { isZoomed, openInLayers, zoomTo } from "report/view.js";

export function findingCharts(run, finding) {
  if (!finding.chart) return faint("Its step is outside those that this report has.");
  const { statistic, scalars, levels, bad, isStructural, evidence, since } = finding.chart;
  const overSteps = { marks: [finding], events: eventsOf([run]), restingStep: finding.step };
  const isInside = statistic && staysInsideItsLimit(run, finding.chart);
  // A NaN that a replay has followed needs no chart of the weights that it has spared.
  const isSpared = isInside && Boolean(finding.op || finding.path);
  const scalarCharts = scalars.map((name, i) => {
    const line = { ...scalarOf(run, name), style: lineStyle(0) };
    const isMain = i === 0 && (!statistic || isSpared);
    return linesChart({
      title: `Evidence: ${name}`,
      lines: [line],
      isLog: isScalarLog([line]),
      levels: i === 0 && !statistic ? levels : [],
      height: isMain ? 220 : 130,
      ...overSteps,
    });
  });
  const ownLevels = isInside ? levels.filter(([label]) => label !== "limit") : levels;
  const ofStatistic = statistic && !isSpared && statisticCharts(run, finding, ownLevels);
  const carried = evidence && evidenceChart(evidence, overSteps);
  const beside = carried && !ofStatistic && scalarCharts.shift();
  const charts = present([beside ? h("div", { class: "pair" }, carried, beside) : carried, ofStatistic, scalarCharts]);
  if (!charts.length) return faint("The charted steps hold none of the numbers that it read.");
  const notes = present([
    isStructural &&
      "This check reads how the run is put together, so no number crosses a limit. The chart shows how the run went.",
    isInside && !isSpared && "The charted samples don't show the number that crossed the limit: the message gives it.",
    bad && !statistic && `The values at fault are the ${bad} ones.`,
    since !== null &&
      `The first sign came at step ${since}, and the check waited until step ${finding.step} to be sure.`,
  ]);
  const zoomLink =
    !ofStatistic &&
    scalars.length > 0 &&
    link("near", "Zoom to it", () => zoomTo(scalarOf(run, scalars[0]), finding.step));
  return [charts, (notes.length > 0 || zoomLink) && faint(notes.join(" "), zoomLink)];
}

// A fault may have come and gone between two samples, and a limit that nothing crosses would contradict the message.
function staysInsideItsLimit(run, { statistic: { source, statistic, scopes, absent }, levels, bad }) {
  const [, limit] = levels.find(([label]) => label === "limit") ?? [];
  if (limit === undefined || !bad || absent) return false;
  const isBeyond = (value) => (bad === "high" ? value > limit : value < limit) || (value === limit && limit !== 0);
  return !scopes.some((scope) => seriesOf(run, source, statistic, scope)?.values.some(isBeyond));
}

function statisticCharts(run, finding, levels) {
  const { source, statistic, scopes, absent, isBrief, isLimitShared } = finding.chart.statistic;
  const read = (scope) => (absent ? withAbsences : seriesOf)(run, source, statistic, scope, absent);
  const named = present(scopes.map(read)).map((series, i) => ({ ...series, style: lineStyle(i) }));
  if (!named.length) return null;
  const family = (isPool(named[0].name) ? inside(null) : alike(named[0].name)).filter(read);
  const others = family.filter((scope) => !scopes.includes(scope));
  const { peers, peersLabel } = peersOf(others, read);
  const shared = {
    isLog: glossary.magnitudes.includes(statistic),
    levels,
    alsoShown: statistic.endsWith("_frac") || statistic === "load_max" ? [0] : [],
  };
  const what = `${source} ${statistic}`;
  const groups = [{ name: what, style: lineStyle(0), series: family.map(read) }];
  const labels = shortLabels(family);
  const ringed = labels.filter((_, i) => scopes.includes(family[i]));
  return [
    h(
      "div",
      { class: "pair" },
      linesChart({
        title: `Evidence: ${what}`,
        lines: [...named, ...peers],
        marks: [finding],
        events: eventsOf([run]),
        peersLabel,
        span: isBrief && !isZoomed() ? [named[0].firsts[0], named[0].lasts.at(-1)] : undefined,
        restingStep: finding.step,
        ...shared,
      }),
      family.length > 1 &&
        profileChart({
          title: "Beside the others",
          scopes: family,
          labels,
          groups,
          step: finding.step,
          ringed,
          ...shared,
          levels: isLimitShared ? levels : [],
        }),
    ),
    faint(
      glossary.statistics[statistic],
      finding.chart.bad && ` The values at fault are the ${finding.chart.bad} ones.`,
      link("near", "Zoom to it", () => zoomTo(named[0], finding.step)),
      link("explore", "Open it in the layers", () =>
        openInLayers(run, { source, statistic, scope: named[0].name, step: finding.step }),
      ),
    ),
  ];
}
