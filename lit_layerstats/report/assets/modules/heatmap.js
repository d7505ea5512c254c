// A statistic of many scopes over steps.

import { cellAround, cellsPlot } from "report/cells.js";
import { columnsIn, isAbsent, isNonfinite, nearestColumn, stepAt, stepsIn } from "report/data.js";
import { h, present } from "report/dom.js";
import { figure, sharingNote } from "report/figure.js";
import { clamp, scaleFor, short } from "report/numbers.js";
import { AXES_HEIGHT, textWidth } from "report/plot.js";
import { numbersOf, valueText } from "report/samples.js";
import { colours, ramp, shades } from "report/theme.js";
import { stepSpan } from "report/view.js";

const ROW_HEIGHT = 20;
// In pixels, what stands from the top of the loss to the first heatmap. The two should fit on one screen.
const ABOVE = 470;

// A cell's level is the index of its shade, or one of these. The last two have no place on a log scale.
const BLANK = -2;
const ABSENT = -1;
const ZERO = shades.length;
const NEGATIVE = shades.length + 1;

// A colour as the four bytes of a pixel.
const wordOf = (channels, opacity = 255) => new Uint32Array(Uint8Array.of(...channels, opacity).buffer)[0];
const GREY = [128, 136, 148];
const WORDS = new Map([
  ...shades.map((shade, level) => [level, wordOf(shade)]),
  [BLANK, 0],
  [ABSENT, wordOf(GREY, 70)],
  [ZERO, wordOf(GREY)],
  [NEGATIVE, wordOf([245, 140, 210])],
]);

export function scaleOfRows(rows, isLog) {
  const span = stepSpan();
  const values = rows.flatMap((row) => columnsIn(row, span).map((i) => row.values[i]));
  // Zeros alone have no range to shade. In the middle shade, layers that don't train would look healthy.
  const isAllZero = values.includes(0) && values.every((value) => value === 0 || !Number.isFinite(value));
  return isAllZero ? { ...scaleFor([], false), hasZeros: true } : scaleFor(values, isLog);
}

function levelOf(series, i, { place, low, high, hasZeros }) {
  const value = series.values[i];
  if (!Number.isFinite(value)) return isAbsent(series, i) ? ABSENT : BLANK;
  if (value === 0 && hasZeros) return ZERO;
  if (place(value) === null) return value < 0 ? NEGATIVE : ZERO;
  const fraction = high > low ? (place(value) - low) / (high - low) : 0.5;
  return Math.round(clamp(fraction, 0, 1) * (shades.length - 1));
}

// The pixels of a column, which covers all its samples. `before` is the last step of the column on its left.
function cellOf({ firsts, lasts }, i, toX, before = lasts[i - 1]) {
  return cellAround(toX, { first: firsts[i], last: lasts[i], before, after: firsts[i + 1] });
}

// Those that reach into the span, even if the sample that stands for them lies outside it.
const columnsOver = ({ firsts, lasts }, [from, to]) =>
  [...firsts.keys()].filter((i) => lasts[i] >= from && firsts[i] <= to);

// The level of each pixel of a row. Where samples meet in a pixel, the one that is furthest from the row's mean wins,
// so a spike shows at any width.
function pixelsOf(series, columns, scale, { toX, width }) {
  const pixels = new Int16Array(Math.ceil(width)).fill(BLANK);
  const levels = columns.map((i) => levelOf(series, i, scale));
  const measured = levels.filter((level) => level >= 0);
  const mean = measured.reduce((sum, level) => sum + level, 0) / measured.length;
  const distance = (level) => (level < 0 ? level : Math.abs(level - mean));
  columns.forEach((i, n) => {
    const [left, size] = cellOf(series, i, toX);
    for (let x = Math.max(0, left); x < Math.min(pixels.length, left + size); x++) {
      if (distance(levels[n]) > distance(pixels[x])) pixels[x] = levels[n];
    }
  });
  return { pixels, distance };
}

function paintShades(canvas, rows, columns, scale, gap) {
  const width = Math.ceil(canvas.width);
  const height = Math.ceil(canvas.height);
  const image = new ImageData(width, height);
  const words = new Uint32Array(image.data.buffer);
  // Rows that are too thin to see share a band, in the same way as samples share a pixel.
  const together = Math.ceil((2 * rows.length) / height);
  for (let first = 0; first < rows.length; first += together) {
    const group = rows.slice(first, first + together).map((row, n) => pixelsOf(row, columns[first + n], scale, canvas));
    const pixels = group[0].pixels.map(
      (_, x) => group.reduce((a, b) => (b.distance(b.pixels[x]) > a.distance(a.pixels[x]) ? b : a)).pixels[x],
    );
    const [top, bottom] = [first, first + group.length].map((row) => Math.round((row * canvas.height) / rows.length));
    // A zero is a thin dash along the middle of its row.
    const middle = Uint32Array.from(pixels, (level) => WORDS.get(level));
    const rest = middle.map((word, x) => (pixels[x] === ZERO ? 0 : word));
    for (let y = top; y < bottom - gap; y++) {
      words.set(Math.abs(2 * y + 1 - top - bottom) <= 2 ? middle : rest, y * width);
    }
  }
  const sheet = new OffscreenCanvas(width, height);
  sheet.getContext("2d").putImageData(image, 0, 0);
  canvas.context.imageSmoothingEnabled = false;
  canvas.context.drawImage(sheet, 0, 0);
}

function stripes(context) {
  const tile = h("canvas", { width: 6, height: 6 });
  const own = Object.assign(tile.getContext("2d"), { fillStyle: "#d61f3c", strokeStyle: "#fff" });
  own.fillRect(0, 0, 6, 6);
  own.stroke(new Path2D("M0 6L6 0"));
  return context.createPattern(tile, "repeat");
}

function paintNonfinite({ context, toX, width }, row, columns, top, height) {
  for (const i of columns.filter((own) => isNonfinite(row, own))) {
    // The first such cell doesn't reach back over steps at which all may have been finite.
    const [left, size] = cellOf(row, i, toX, isNonfinite(row, i - 1) ? row.lasts[i - 1] : row.firsts[i] - 1);
    const [start, end] = [left, left + size].map((x) => clamp(x, 0, width));
    context.fillRect(start, top, end - start, height);
  }
}

// Writes what is absent across the longest stretch of such samples, if the words fit.
function paintAbsence({ context, toX, width }, row, columns, y) {
  let longest = [0, 0];
  let start = null;
  for (const i of columns) {
    start = isAbsent(row, i) ? (start ?? i) : null;
    if (start === null) continue;
    const left = start === columns[0] ? 0 : toX(row.firsts[start]);
    const right = i === columns.at(-1) ? width : toX(row.lasts[i]);
    if (right - left > longest[1] - longest[0]) longest = [left, right];
  }
  if (longest[1] - longest[0] < textWidth(row.absent)) return;
  Object.assign(context, { fillStyle: colours().text, textAlign: "center", textBaseline: "middle" });
  // An outline in the colour of the background keeps the words legible over cells.
  Object.assign(context, { strokeStyle: colours().card, lineWidth: 3, lineJoin: "round" });
  const x = (longest[0] + longest[1]) / 2;
  context.strokeText(row.absent, x, y);
  context.fillText(row.absent, x, y);
}

function paintRows(canvas, rows, columns, scale) {
  const tall = canvas.height / rows.length;
  const gap = tall > 9 ? 1 : 0;
  paintShades(canvas, rows, columns, scale, gap);
  canvas.context.fillStyle = stripes(canvas.context);
  for (const [n, row] of rows.entries()) {
    paintNonfinite(canvas, row, columns[n], Math.round(n * tall), Math.max(2, tall - gap));
  }
  for (const [n, row] of rows.entries()) {
    if (row.absences && tall >= 11) paintAbsence(canvas, row, columns[n], (n + 0.5) * tall);
  }
}

// Each of `rows` is a series with a short `label`. `open` is called with the scope and the step that are clicked.
export function heatmap({ title, rows, scale, marks, events, open }) {
  const span = stepSpan();
  const columns = rows.map((row) => columnsOver(row, span));
  const rowWith = (test) => rows.find((row, n) => columns[n].some((i) => test(row, i)));
  const absent = rows.some((row) => row.absences) && rowWith(isAbsent)?.absent;
  const notes = [
    rowWith(isNonfinite) && "Striped cells have NaN or infinite values.",
    absent && `Grey cells are samples with ${absent}.`,
    scale.hasZeros && "A thin dash is 0.",
    scale.hasNegatives && "Pink cells are negative, which a log scale can't show.",
    sharingNote(rows, span),
  ];
  function draw(element, readout) {
    const text = h("span");
    const key = !scale.isEmpty && ramp(short(scale.value(scale.low)), short(scale.value(scale.high)));
    readout.append(...present([key, text]));
    cellsPlot(element, {
      labels: rows.map((row) => row.label),
      marks,
      events,
      paint: (canvas) => paintRows(canvas, rows, columns, scale),
      stops: (row) => stepsIn([rows[row]], span),
      pick: (step, row) => open(rows[row].name, step),
      read(step, row) {
        const i = nearestColumn(rows[row], step ?? span[1], span);
        text.replaceChildren(
          `${rows[row].name} `,
          h("b", null, valueText(rows[row], i)),
          i === undefined ? "" : ` at step ${stepAt(rows[row], i)}`,
        );
      },
    });
  }
  const room = clamp(innerHeight - ABOVE, 12 * ROW_HEIGHT, 24 * ROW_HEIGHT);
  const height = AXES_HEIGHT + Math.min(ROW_HEIGHT * rows.length, room);
  return figure({ title, height, draw, notes, numbers: () => numbersOf(rows, span) });
}
