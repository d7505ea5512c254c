// Dashed lines across a chart at a value, such as a check's limit, with labels that keep clear of the data.

import { short } from "report/numbers.js";
import { textWidth } from "report/plot.js";
import { colours } from "report/theme.js";

const LABEL_HEIGHT = 15;
// From a chart's ends, where a finding's mark often stands.
const INSET = 12;
// A label may reach this far into the padding above a chart.
const ROOM_ABOVE = 8;

const overlap = (a, b) => a.left <= b.right && b.left <= a.right && a.top <= b.bottom && b.top <= a.bottom;

// A box around each stretch of a line between two of its points.
function boxesOfLines({ data: [xs, ...lines], toX, toY }) {
  return lines.flatMap((line) => {
    const points = [...line.keys()].filter((i) => Number.isFinite(line[i])).map((i) => [toX(xs[i]), toY(line[i])]);
    return points.map(([x, y], n) => {
      const [nextX, nextY] = points[n + 1] ?? [x, y];
      return { left: x, right: nextX, top: Math.min(y, nextY), bottom: Math.max(y, nextY) };
    });
  });
}

// Above the line or below it, at the chart's right end or at its left. The first is the one to prefer.
function boxesForLabel({ width, height }, text, y) {
  const size = textWidth(text);
  const boxes = [width - size - INSET, INSET].flatMap((left) =>
    [y - LABEL_HEIGHT - 1, y + 2].map((top) => ({ left, right: left + size, top, bottom: top + LABEL_HEIGHT })),
  );
  return boxes.filter(({ top, bottom }) => top >= -ROOM_ABOVE && bottom <= height);
}

// Where no place is clear, the lines fade behind the label.
function paintLabel(context, text, { left, right, top, bottom }) {
  Object.assign(context, { fillStyle: colours().card, globalAlpha: 0.85 });
  context.fillRect(left - 2, top, right - left + 4, bottom - top);
  Object.assign(context, { fillStyle: colours().text, globalAlpha: 1, textAlign: "left", textBaseline: "bottom" });
  context.fillText(text, left, bottom - 1);
}

// Each of `levels` is a label and a value. `place` gives a value's place on the axis, or null.
// `markedSteps` are those with an upright line, such as a finding's.
export function paintLevels(canvas, levels, place, markedSteps = []) {
  const { context, toX, toY, width, height } = canvas;
  const shown = levels
    .filter(([, value]) => place(value) !== null)
    .map(([label, value]) => ({ text: `${label}: ${short(value)}`, y: toY(place(value)) }));
  if (!shown.length) return;
  Object.assign(context, { strokeStyle: colours().text, lineWidth: 1 });
  context.setLineDash([8, 4]);
  for (const { y } of shown) context.stroke(new Path2D(`M0 ${y}H${width}`));
  context.setLineDash([]);

  const lines = [
    ...boxesOfLines(canvas),
    ...shown.map(({ y }) => ({ left: 0, right: width, top: y, bottom: y })),
    ...markedSteps.map((step) => ({ left: toX(step), right: toX(step), top: 0, bottom: height })),
  ];
  const labels = [];
  const crossings = (box, others) => others.filter((other) => overlap(box, other)).length;
  const byClearance = (a, b) =>
    crossings(a, labels) - crossings(b, labels) || crossings(a, lines) - crossings(b, lines);
  for (const { text, y } of shown) {
    const [box] = boxesForLabel(canvas, text, y).sort(byClearance);
    labels.push(box);
    paintLabel(context, text, box);
  }
}
