// The charts that show why a finding was made.

import { glossary, scalarOf, seriesOf, withAbsences } from "report/data.js";
import { faint, h, link, present } from "report/dom.js";
import { linesChart } from "report/lines.js";
import { profileChart } from "report/profile.js";
import { isScalarLog } from "report/scalars.js";
import { alike, inside, isPool, shortLabels, someOf } from "report/scopes.js";
import { lineStyle, peerStyle } from "report/theme.js";
import { chosen, openInLayers, zoomTo } from "report/view.js";

const MOST_PEERS = 24;

export function findingCharts(run, finding) {
  if (!finding.chart) return faint("Its step is outside those that this report has.");
  const { statistic, scalars, levels, bad, isStructural } = finding.chart;
  const scalarCharts = scalars.map((name, i) => {
    const line = { ...scalarOf(run, name), style: lineStyle(0) };
    const isMain = !statistic && i === 0;
    const own = { levels: isMain ? levels : [], height: isMain ? 220 : 130, restingStep: finding.step };
    return linesChart({
      title: `Evidence: ${name}`,
      lines: [line],
      isLog: isScalarLog([line]),
      marks: [finding],
      ...own,
    });
  });
  const charts = present([statistic && statisticCharts(run, finding), scalarCharts]);
  return [
    isStructural &&
      faint(
        "This check reads how the run is put together, so no number crosses a limit. The chart shows how the run went.",
      ),
    charts.length ? charts : faint("The charted steps hold none of the numbers that it read."),
    charts.length > 0 && bad && faint(`The values at fault are the ${bad} ones.`),
  ];
}

function statisticCharts(run, finding) {
  const { source, statistic, scopes, absent, isBrief, isLimitShared } = finding.chart.statistic;
  const read = (scope) => (absent ? withAbsences : seriesOf)(run, source, statistic, scope, absent);
  const named = present(scopes.map(read)).map((series, i) => ({ ...series, style: lineStyle(i) }));
  if (!named.length) return null;
  const family = (isPool(named[0].name) ? inside(null) : alike(named[0].name)).filter(read);
  const others = family.filter((scope) => !scopes.includes(scope));
  const peers = someOf(others, MOST_PEERS).map((scope) => ({ ...read(scope), style: peerStyle() }));
  const peersLabel = peers.length < others.length ? `${peers.length} of the ${others.length} others` : "the others";
  const shared = {
    isLog: glossary.magnitudes.includes(statistic),
    levels: finding.chart.levels,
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
        peersLabel,
        ...(isBrief &&
          chosen("from") === null &&
          chosen("to") === null && { span: [named[0].firsts[0], named[0].lasts.at(-1)] }),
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
          ...(!isLimitShared && { levels: [] }),
        }),
    ),
    faint(
      glossary.statistics[statistic],
      link("near", "Zoom to it", () => zoomTo(named[0], finding.step)),
      link("explore", "Open it in the layers", () =>
        openInLayers(run, { source, statistic, scope: named[0].name, step: finding.step }),
      ),
    ),
  ];
}
