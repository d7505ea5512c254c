// A chart of values over named places, such as layers or numbers of shots.

import { h } from "report/dom.js";
import { figure } from "report/figure.js";
import { clamp, scaleFor, short } from "report/numbers.js";
import { axis, newPlot, paintCross, paintLevel, valueAxis } from "report/plot.js";
import { colours, swatch } from "report/theme.js";

const HEIGHT = 220;
const endsOf = ({ value, interval }) => interval ?? [value, value];

// Each of `lines` has a name, a style, and for each of `labels` a point or null. A point has a `value`, and may have
// the two ends of an `interval` and a `remark`. The labels in `ringed` get a ring.
export function categoriesChart({
  title,
  labels,
  lines,
  isLog,
  numbers,
  levels = [],
  ringed = [],
  zeroLabel,
  alsoShown = [],
  notes,
}) {
  const scale = scaleFor(
    [
      ...lines.flatMap((line) => line.points.filter(Boolean).flatMap(endsOf)),
      ...levels.map(([, value]) => value),
      ...alsoShown,
    ],
    isLog,
  );

  function draw(element, readout) {
    const { range, place, axis: yAxis } = valueAxis(scale, element, zeroLabel);
    const shortLabels = labels.map((label) => (label.length > 16 ? `…${label.slice(-15)}` : label));
    const every = Math.ceil(
      (labels.length * (7 * Math.max(...shortLabels.map((label) => label.length)) + 10)) /
        (element.clientWidth - yAxis.size),
    );
    let current = Math.max(0, labels.indexOf(ringed[0]));
    const shown = labels.map((_, i) => i).filter((i) => i % every === current % every);
    const plot = newPlot(element, {
      x: [-0.5, labels.length - 0.5],
      y: range,
      xAxis: axis({ size: 22, splits: () => shown, values: () => shown.map((i) => shortLabels[i]) }),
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
        for (const [label, value] of levels)
          if (place(value) !== null) paintLevel(canvas, `${label} ${short(value)}`, place(value));
        for (const { points, style } of lines) {
          for (const [i, point] of points.entries())
            if (point) paintPoint(canvas, i, point, style, place, ringed.includes(labels[i]));
        }
      },
    });
    const [cursor, where, values] = [h("div", { class: "cursor", hidden: true }), h("span"), lines.map(() => h("b"))];
    readout.append(where, ...lines.map((line, n) => h("span", null, swatch(line.style), `${line.name} `, values[n])));
    plot.over.append(cursor);
    function read(i, isPointed = true) {
      current = clamp(i, 0, labels.length - 1);
      cursor.hidden = !isPointed;
      cursor.style.left = `${(100 * (current + 0.5)) / labels.length}%`;
      where.textContent = `${labels[current]}:`;
      lines.forEach(({ points: { [current]: point } }, n) => {
        values[n].textContent = point
          ? `${short(point.value)}${point.interval ? `, ${point.interval.map(short).join(" to ")}` : ""}${point.remark ?? ""}`
          : "none";
      });
    }
    plot.over.onpointermove = (event) => read(Math.round(plot.posToVal(event.offsetX, "x")));
    element.onkeydown = ({ key }) =>
      void (["ArrowLeft", "ArrowRight"].includes(key) && read(current + (key === "ArrowLeft" ? -1 : 1)));
    read(current, false);
  }
  return figure({ title, height: HEIGHT, draw, numbers, notes });
}

function paintPoint({ context, toX, toY }, i, point, style, place, isRinged) {
  const x = toX(i);
  if (point.value === Infinity) paintCross(context, x, 5);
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
