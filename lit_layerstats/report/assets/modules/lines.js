// A chart of series over steps.

import { columnsIn, isAbsent, nearestColumn, nonfiniteSteps, stepAt, stepsIn, valueAt } from "report/data.js";
import { h, present } from "report/dom.js";
import { figure, sharingNote } from "report/figure.js";
import { paintLevels } from "report/levels.js";
import { scaleFor, scaleNotes } from "report/numbers.js";
import { paintCross, stepPlot, valueAxis } from "report/plot.js";
import { numbersOf, valueText } from "report/samples.js";
import { someOf } from "report/scopes.js";
import { peerStyle, swatch } from "report/theme.js";
import { stepSpan } from "report/view.js";

const MOST_DOTS = 80;
const MOST_PEERS = 24;
// In pixels, the size of a named series' dots where no line joins them.
const LONE_DOT = 7;

// Some of the scopes as grey lines for the background, and what the readout calls them. `read` gives a scope's series.
export function peersOf(scopes, read) {
  const peers = someOf(scopes, MOST_PEERS).map((scope) => ({ ...read(scope), style: peerStyle() }));
  const peersLabel = peers.length < scopes.length ? `${peers.length} of the ${scopes.length} others` : "the others";
  return { peers, peersLabel };
}

// Each of `lines` is a series with a `style`. Each of `levels` is a label and a value, such as a limit.
// Without a cursor, the readout is of `restingStep` or the last step. The axis also covers the values `alsoShown`.
export function linesChart({
  title,
  lines,
  isLog,
  levels = [],
  marks = [],
  events,
  height = 220,
  peersLabel,
  restingStep,
  span = stepSpan(),
  alsoShown = [],
  controls,
  note,
}) {
  const columns = lines.map((line) => columnsIn(line, span));
  const values = lines.flatMap((line, n) => columns[n].map((i) => valueAt(line, i)));
  const scale = scaleFor([...values, ...levels.map(([, value]) => value), ...alsoShown], isLog);
  const crosses = lines.flatMap((line) => nonfiniteSteps(line, span));
  const notes = [
    note,
    !values.length && "Nothing was measured at these steps.",
    crosses.length > 0 && "× marks a sample with NaN or infinite values.",
    scale.hasAbsences && `"none" is a sample with ${lines.find((line) => line.absences).absent}.`,
    ...scaleNotes(scale),
    sharingNote(lines, span),
  ];

  function draw(element, readout) {
    const { range, place, axis } = valueAxis(scale, element);
    // The first line is drawn last, on top of the others. A line breaks at a sample that has no value.
    const order = lines.map((_, n) => n).reverse();
    const tables = order.map((n) => [
      columns[n].map((i) => stepAt(lines[n], i)),
      columns[n].map((i) => place(lines[n].values[i])),
    ]);
    const data = uPlot.join(tables);
    const named = lines.filter((line) => !line.style.isPeer);
    const stops = stepsIn(named, span);
    const markedSteps = marks.map(({ step }) => step);
    const show = fillReadout(readout, lines, peersLabel, span);
    stepPlot(element, {
      span,
      y: range,
      yAxis: axis,
      series: order.map((n, k) => seriesStyle(lines[n], tables[k], data[0], element.clientWidth)),
      data,
      marks,
      events,
      stops: () => stops,
      read: (step) => show(step ?? restingStep ?? span[1]),
      paint(canvas) {
        if (scale.hasAbsences) for (const n of order) paintAbsences(canvas, lines[n], columns[n], place(null));
        for (const x of pixelsOf(canvas, crosses)) paintCross(canvas.context, x, 5);
      },
      paintOver: (canvas) => paintLevels(canvas, levels, place, markedSteps),
    });
  }
  return figure({ title, height, draw, notes, controls, numbers: () => numbersOf(lines, span) });
}

// Marks that fall on the same two pixels are painted once.
const pixelsOf = ({ toX }, steps) => new Set(steps.map((step) => 2 * Math.round(toX(step) / 2)));

function paintAbsences(canvas, line, columns, place) {
  const steps = columns.filter((i) => isAbsent(line, i)).map((i) => stepAt(line, i));
  const y = canvas.toY(place);
  canvas.context.fillStyle = line.style.colour;
  for (const x of pixelsOf(canvas, steps)) canvas.context.fillRect(x - 2, y - 2, 4, 4);
}

// uPlot's settings for a line with these steps and places. `joinedSteps` are those of all lines.
function seriesStyle({ style, isSudden }, [steps, places], joinedSteps, chartWidth) {
  const { colour, dash, width, isPeer } = style;
  const hasDots = isSudden || steps.length <= (isPeer ? 2 : MOST_DOTS);
  const points = { show: hasDots, size: 2 * width + 1, width: 0, fill: colour };
  // A fraction of non-finite values jumps, so a line between two samples would claim what nobody has seen.
  if (isSudden) {
    if (!isPeer && steps.length <= MOST_DOTS) points.size = LONE_DOT;
    return { stroke: colour, paths: () => null, points };
  }
  if (!hasDots && places.includes(null)) {
    // A value between two breaks would be invisible without a dot.
    const isEnd = (i) => (places[i] ?? null) === null;
    const lone = new Set(steps.filter((_, i) => !isEnd(i) && isEnd(i - 1) && isEnd(i + 1)));
    points.filter = () => [...joinedSteps.keys()].filter((i) => lone.has(joinedSteps[i]));
  }
  // A dense line is drawn thin, which is clearer and takes a fraction of the time.
  const isDense = steps.length > chartWidth / 4;
  return { stroke: colour, width: isDense ? 1 : width, dash: dash.map((length) => length * uPlot.pxRatio), points };
}

// Returns a function that shows the values at a step. A line with no sample there names the step of its value.
function fillReadout(readout, lines, peersLabel, span) {
  const named = lines.filter((line) => !line.style.isPeer);
  const peer = lines.find((line) => line.style.isPeer);
  const values = named.map(() => h("b"));
  const stepText = h("span", { class: "faint" });
  const entries = named.map((line, n) => h("span", null, swatch(line.style), `${line.name} `, values[n]));
  readout.append(...present([entries, peer && h("span", null, swatch(peer.style), peersLabel), stepText]));
  return (step) => {
    const found = named.map((line) => nearestColumn(line, step, span));
    const steps = named.map((line, n) => (found[n] === undefined ? undefined : stepAt(line, found[n])));
    const shown = steps.find((own) => own !== undefined);
    stepText.textContent = shown === undefined ? "" : `at step ${shown}`;
    named.forEach((line, n) => {
      const ownStep = (steps[n] ?? shown) === shown ? "" : ` (step ${steps[n]})`;
      values[n].textContent = valueText(line, found[n]) + ownStep;
    });
  };
}
