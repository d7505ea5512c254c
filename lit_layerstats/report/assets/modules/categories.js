// A chart of values over named places, such as layers or numbers of shots.

import { h } from "report/dom.js";
import { figure } from "report/figure.js";
import { paintLevels } from "report/levels.js";
import { clamp, scaleFor, scaleNotes, short } from "report/numbers.js";
import { axis, newPlot, paintCross, textWidth, valueAxis } from "report/plot.js";
import { colours, swatch } from "report/theme.js";

// In pixels.
const HEIGHT = 220;
const LABEL_GAP = 10;
const endsOf = ({ value, interval }) => interval ?? [value, value];

// Each of `lines` has a name, a style, and for each of `labels` a point or null. A point has a `value`, and may have
// the two ends of an `interval`, a `remark` and `hasCross`. The labels in `ringed` get a ring.
export function categoriesChart({
  title,
  key,
  labels,
  lines,
  isLog,
  numbers,
  levels = [],
  ringed = [],
  alsoShown = [],
  notes = [],
}) {
  const scale = scaleFor(
    [
      ...lines.flatMap((line) => line.points.filter(Boolean).flatMap(endsOf)),
      ...levels.map(([, value]) => value),
      ...alsoShown,
    ],
    isLog,
  );
  const first = Math.max(0, labels.indexOf(ringed[0]));

  function draw(element, readout) {
    const { range, place, axis: yAxis } = valueAxis(scale, element);
    // A label is never cut short, for two might then read the same. Long ones stand at every so many places.
    const widest = Math.max(...labels.map(textWidth)) + LABEL_GAP;
    const every = Math.ceil((labels.length * widest) / (element.clientWidth - yAxis.size));
    const labelled = labels.map((_, i) => i).filter((i) => i % every === first % every);
    const plot = newPlot(element, {
      x: [-0.5, labels.length - 0.5],
      y: range,
      xAxis: axis({ size: 22, splits: () => labelled, values: () => labelled.map(() => "") }),
      yAxis,
      series: lines.map(({ style: { colour, dash } }) => ({
        stroke: colour,
        width: 1.5,
        dash: dash.map((length) => length * uPlot.pxRatio),
        points: { show: true, size: labels.length > 40 ? 3 : 6, width: 0, fill: colour },
      })),
      data: [
        labels.map((_, i) => i),
        ...lines.map((line) => line.points.map((point) => (point ? place(point.value) : undefined))),
      ],
      paint(canvas) {
        paintLevels(canvas, levels, place);
        for (const { points, style } of lines) {
          for (const [i, point] of points.entries())
            if (point) paintPoint(canvas, i, point, style, place, ringed.includes(labels[i]));
        }
        paintLabels(canvas, labels, labelled, [-yAxis.size, element.clientWidth - yAxis.size]);
      },
    });
    followPointer({ element, plot, readout, labels, lines, first });
  }
  return figure({ title, key, height: HEIGHT, draw, numbers, notes: [...notes, ...scaleNotes(scale)] });
}

// The readout is of the place `first`, until the mouse, a finger or an arrow key chooses another.
function followPointer({ element, plot, readout, labels, lines, first }) {
  const cursor = h("div", { class: "cursor", hidden: true });
  const where = h("span");
  const values = lines.map(() => h("b"));
  readout.append(where, ...lines.map((line, n) => h("span", null, swatch(line.style), `${line.name} `, values[n])));
  plot.over.append(cursor);
  let current = first;
  function read() {
    where.textContent = `${labels[current]}:`;
    for (const [n, line] of lines.entries()) values[n].textContent = pointText(line.points[current]);
  }
  function moveTo(i) {
    current = clamp(i, 0, labels.length - 1);
    cursor.hidden = false;
    cursor.style.left = `${(100 * (current + 0.5)) / labels.length}%`;
    read();
  }
  function pointAt({ clientX }) {
    moveTo(Math.round(plot.posToVal(clientX - plot.over.getBoundingClientRect().left, "x")));
  }
  element.onpointermove = pointAt;
  element.onpointerdown = pointAt;
  element.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move) moveTo(current + move);
  };
  read();
}

function pointText(point) {
  if (!point) return "none";
  const interval = point.interval ? `, ${point.interval.map(short).join(" to ")}` : "";
  return `${short(point.value)}${interval}${point.remark ?? ""}`;
}

// A label that would reach over an edge moves inwards, and is left out if it then touches the one before it.
function paintLabels({ context, toX, height }, labels, labelled, [leftEdge, rightEdge]) {
  Object.assign(context, { fillStyle: colours().faint, textAlign: "left", textBaseline: "top" });
  let free = leftEdge;
  for (const i of labelled) {
    const width = textWidth(labels[i]);
    const left = clamp(toX(i) - width / 2, leftEdge, rightEdge - width);
    if (left < free) continue;
    context.fillText(labels[i], left, height + 4);
    free = left + width + 1;
  }
}

function paintPoint({ context, toX, toY }, i, point, style, place, isRinged) {
  const x = toX(i);
  if (point.hasCross) paintCross(context, x, 5);
  if (place(point.value) === null) return;
  if (point.interval) {
    const [low, high] = endsOf(point).map((end) => toY(place(end)));
    Object.assign(context, { strokeStyle: style.colour, lineWidth: 1.2 });
    context.stroke(new Path2D(`M${x - 4} ${low}h8m-4 0V${high}m-4 0h8`));
  }
  if (isRinged) {
    Object.assign(context, { strokeStyle: colours().text, lineWidth: 1.5 });
    context.beginPath();
    context.arc(x, toY(place(point.value)), 7, 0, 2 * Math.PI);
    context.stroke();
  }
}
