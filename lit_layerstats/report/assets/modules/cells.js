// Charts of rows over steps, whose cells are shaded. A cell stands at a measured step, and the steps between stay blank.

import { h } from "report/dom.js";
import { clamp } from "report/numbers.js";
import { AXES_HEIGHT, axis, gutter, stepPlot, textWidth } from "report/plot.js";
import { colours } from "report/theme.js";

const NARROWEST = 2;
const WIDEST = 12;
const LINE_HEIGHT = 13;
const LABEL_GAP = 5;
// A chart of this many rows or fewer grows until each label that takes several lines has room.
const MOST_TALL_ROWS = 40;

// The left edge and the width of a cell for the steps `first` to `last`. It reaches half the way to each neighbour, but
// over no other step unless steps are narrower than a cell.
export function cellAround(toX, { first, last = first, before = -Infinity, after = Infinity }) {
  const oneStep = toX(1) - toX(0);
  const reach = (gap) => clamp(gap * oneStep, NARROWEST, Math.max(WIDEST, oneStep)) / 2;
  const left = Math.floor(toX(first) - reach(first - before));
  return [left, Math.ceil(toX(last) + reach(after - last)) - left];
}

// A label is never cut short, for two might then read the same. It breaks into lines, after a separator if it can.
function linesOf(label, room) {
  if (textWidth(label) <= room) return [label];
  const pieces = label.split(/(?<=[/._])/).flatMap((piece) => (textWidth(piece) <= room ? [piece] : [...piece]));
  const lines = [""];
  for (const piece of pieces) {
    if (textWidth(lines.at(-1) + piece) <= room) lines[lines.length - 1] += piece;
    else lines.push(piece);
  }
  return lines;
}

// If the rows are lower than their labels, only every so many get one, among them `firstRow`.
function paintLabels({ context, height }, labels, labelHeight, firstRow) {
  const every = Math.ceil((labelHeight * labels.length) / height);
  Object.assign(context, { fillStyle: colours().faint, textAlign: "right", textBaseline: "middle" });
  labels.forEach((lines, row) => {
    if (row % every !== firstRow % every) return;
    const half = ((lines.length - 1) * LINE_HEIGHT) / 2;
    const top = clamp(((row + 0.5) * height) / labels.length, half, height - half) - half;
    for (const [n, line] of lines.entries()) context.fillText(line, -LABEL_GAP, top + n * LINE_HEIGHT);
  });
}

// Row 0 is at the top. `read`, `stops` and `pick` are as for `stepPlot`, and also get the row under the cursor.
export function cellsPlot(element, { labels, firstRow = 0, paint, read, stops, pick, ...options }) {
  const wrapped = labels.map((label) => linesOf(label, gutter(element) - LABEL_GAP));
  const mostLines = Math.max(...wrapped.map((lines) => lines.length));
  const labelHeight = mostLines === 1 ? LINE_HEIGHT : mostLines * LINE_HEIGHT + LABEL_GAP;
  if (mostLines > 1 && labels.length <= MOST_TALL_ROWS) {
    element.style.height = `${Math.max(element.clientHeight, labels.length * labelHeight + AXES_HEIGHT)}px`;
  }
  const band = h("div", { class: "row-cursor", hidden: true, style: `height: ${100 / labels.length}%` });
  let row = firstRow;
  let step = null;
  function moveTo(next) {
    row = clamp(next, 0, labels.length - 1);
    band.hidden = false;
    band.style.top = `${(100 * row) / labels.length}%`;
  }
  const plot = stepPlot(element, {
    ...options,
    y: [-labels.length, 0],
    yAxis: axis({ size: gutter(element), grid: { show: false }, splits: () => [], values: () => [] }),
    paint(canvas) {
      paint(canvas);
      paintLabels(canvas, wrapped, labelHeight, firstRow);
    },
    stops: () => stops(row),
    pick: pick && ((picked) => pick(picked, row)),
    pointAt(y) {
      if (y === null) band.hidden = true;
      else moveTo(Math.floor(-y));
    },
    read(pointed) {
      step = pointed;
      read(step, row);
    },
  });
  plot.over.append(band);
  element.addEventListener("keydown", (event) => {
    const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    moveTo(row + move);
    read(step, row);
  });
}
