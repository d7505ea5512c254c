// What the charts have in common: uPlot's axes, and for charts over steps the shared cursor, zoom and keys.

import { distinct } from "report/data.js";
import { h } from "report/dom.js";
import { EVENT_HEIGHT, eventLegend, eventsIn, eventsOf, paintEvents } from "report/events.js";
import { followGestures } from "report/gestures.js";
import { clamp, nearest, tickLabels, ticks } from "report/numbers.js";
import { colours } from "report/theme.js";
import { chosenNumber, drawnRuns, go, stepSpan, zoom } from "report/view.js";

export const FONT = "12px system-ui, sans-serif";
// In pixels, the room above and below the area in which a chart's values lie.
export const AXES_HEIGHT = 30;
const FLOOR_HEIGHT = 16;
const STEP_INCREMENTS = Array.from({ length: 36 }, (_, i) => [1, 2, 5][i % 3] * 10 ** Math.floor(i / 3));
// Charts of one width have the same room for their labels, so that their steps line up.
export const gutter = (element) => (element.clientWidth < 700 ? 76 : 164);
const plots = new Set();

const ruler = Object.assign(h("canvas").getContext("2d"), { font: FONT });
export const textWidth = (text) => ruler.measureText(text).width;

export function axis(options) {
  const { faint, grid } = colours();
  return { font: FONT, stroke: faint, gap: 3, grid: { stroke: grid, width: 1 }, ticks: { show: false }, ...options };
}

// Values that have no place on a scale stand below it, on a floor of their own.
const floorsOf = (scale) =>
  [
    scale.hasZeros && { label: "0", holds: (value) => value === 0 },
    scale.hasNegatives && { label: "< 0", holds: (value) => value < 0 && value > -Infinity },
    scale.hasAbsences && { label: "none", holds: (value) => value === null },
  ].filter(Boolean);

// The range and the axis for a scale, and a function that gives the place of a value, or null.
export function valueAxis(scale, element) {
  const floors = floorsOf(scale);
  const size = Math.max(Math.abs(scale.low), Math.abs(scale.high));
  const isFlat = scale.high - scale.low <= size * 1e-7;
  // Above a floor a log scale covers two decades at least, so that the floor doesn't look close to the rest.
  const least = scale.isLog ? 2 * (isFlat || floors.length > 0) : isFlat * (size || 1);
  const width = Math.max(scale.high - scale.low, least);
  const middle = (scale.low + scale.high) / 2;
  const bottom = middle - 0.58 * width;
  const top = middle + 0.64 * width;
  const pixels = element.clientHeight - AXES_HEIGHT - floors.length * FLOOR_HEIGHT;
  const floorPlace = (n) => bottom - ((n + 1) * FLOOR_HEIGHT * (top - bottom)) / pixels;
  const places = scale.isEmpty ? [] : ticks(scale, bottom, top, Math.max(3, pixels / 30));
  const splits = [...floors.map((_, n) => floorPlace(n)), ...places];
  const labels = [...floors.map(({ label }) => label), ...tickLabels(places.map(scale.value))];
  function place(value) {
    const floor = floors.findIndex(({ holds }) => holds(value));
    return floor < 0 ? scale.place(value) : floorPlace(floor);
  }
  const room = Math.max(gutter(element), ...labels.map((label) => Math.ceil(textWidth(label)) + 4));
  return {
    range: [floors.length ? floorPlace(floors.length - 0.6) : bottom, top],
    place,
    axis: axis({ size: room, splits: () => splits, values: () => labels, filter: (_, all) => all }),
  };
}

// `paint` draws in CSS pixels, over whatever uPlot has drawn of `data`.
export function newPlot(element, { x, y, xAxis, yAxis, series = [], data, paint }) {
  const draw = (plot) => {
    const { ctx, bbox } = plot;
    const ratio = uPlot.pxRatio;
    ctx.save();
    ctx.setTransform(ratio, 0, 0, ratio, bbox.left, bbox.top);
    ctx.setLineDash([]);
    Object.assign(ctx, { font: FONT, textBaseline: "bottom", textAlign: "left", lineWidth: 1 });
    const [toX, toY] = ["x", "y"].map((key) => (value) => plot.valToPos(value, key));
    paint({ context: ctx, data: plot.data, toX, toY, width: bbox.width / ratio, height: bbox.height / ratio });
    ctx.restore();
  };
  const settings = {
    width: element.clientWidth,
    height: element.clientHeight,
    padding: [8, 24, 0, 0],
    legend: { show: false },
    cursor: { show: false },
    scales: { x: { time: false, range: () => x }, y: { range: () => y } },
    axes: [xAxis, yAxis],
    series: [{}, ...(series.length ? series : [{}])],
    hooks: { draw: [draw] },
  };
  const plot = new uPlot(settings, series.length ? data : [x, [null, null]], element);
  plots.add(plot);
  return plot;
}

export function forgetRemovedPlots() {
  for (const plot of plots) {
    if (plot.root.isConnected) continue;
    plot.destroy();
    plots.delete(plot);
  }
}

function pointAll(step) {
  for (const plot of plots) plot.point?.(step);
}

// `read` fills the readout for a step, or for null without a cursor. `stops` gives the steps that the cursor visits.
// `marks` are findings, and `events` stand on the step axis. `pick` answers a click or Enter; by default it pins the step.
// `paint` draws under the marks, and `paintOver` over them.
// `pointAt` is told the place on the y axis that is pointed at, or null when the pointer leaves.
export function stepPlot(
  element,
  {
    span = stepSpan(),
    marks = [],
    events = eventsOf(drawnRuns()),
    paint,
    paintOver,
    read,
    stops,
    pick = (step) => go({ at: step }),
    pointAt,
    ...options
  },
) {
  const [from, to] = span;
  const isInSpan = (step) => step !== null && step >= from && step <= to;
  const pinned = chosenNumber("at");
  const shownEvents = eventsIn(events, span);
  const eventRoom = shownEvents.length ? EVENT_HEIGHT : 0;
  if (eventRoom) {
    element.style.height = `${element.clientHeight + eventRoom}px`;
    element.after(eventLegend(shownEvents));
  }
  const margin = Math.max(0.5, (to - from) / 200);
  const plot = newPlot(element, {
    ...options,
    x: [from - margin, to + margin],
    xAxis: axis({ size: 22 + eventRoom, gap: 3 + eventRoom, space: 70, incrs: STEP_INCREMENTS }),
    paint(canvas) {
      paint?.(canvas);
      paintEvents(canvas, shownEvents, span);
      for (const mark of [...marks, { step: pinned }]) if (isInSpan(mark.step)) paintMark(canvas, mark);
      paintOver?.(canvas);
    },
  });

  const cursor = h("div", { class: "cursor", hidden: true });
  const eventText = h("div", { class: "event-text", role: "status" });
  plot.over.append(cursor);
  element.before(eventText);
  let current = null;
  plot.point = (step) => {
    current = step;
    cursor.hidden = !isInSpan(step);
    if (!cursor.hidden) cursor.style.left = `${plot.valToPos(step, "x")}px`;
    eventText.replaceChildren();
    read(step ?? pinned);
  };
  // All charts follow the cursor, and the one in use also says what happened at the step.
  function point(step) {
    pointAll(step);
    const here = step === null ? [] : eventsIn(shownEvents, [step, step]);
    if (here.length) eventText.append(h("span", null, here.map(({ label }) => label).join("; ")));
  }

  const eventSteps = shownEvents.map(({ first }) => Math.max(first, from));
  const allStops = () => ascending([...stops(), ...eventSteps]);
  const stepUnder = ({ x }) => (allStops().length ? nearest(allStops(), plot.posToVal(x, "x")) : null);
  followGestures(plot.root, plot.over, {
    point(place) {
      pointAt?.(plot.posToVal(place.y, "y"));
      point(stepUnder(place));
    },
    leave() {
      pointAt?.(null);
      point(null);
    },
    // A click on the labels names no step.
    pick: (place) => pick(place.x < 0 ? pinned : stepUnder(place)),
    zoom: (left, right) => zoom(plot.posToVal(left, "x"), plot.posToVal(right, "x")),
  });
  followKeys(element, {
    span,
    here: () => current ?? pinned,
    stops: allStops,
    marked: ascending([...marks.map(({ step }) => step).filter(isInSpan), ...eventSteps]),
    point,
    pick,
  });
  element.addEventListener("blur", () => eventText.replaceChildren());
  read(pinned);
  return plot;
}

const ascending = (steps) => distinct(steps).sort((a, b) => a - b);

function followKeys(element, { span: [from, to], here, stops, marked, point, pick }) {
  const next = (steps) => point(steps.find((step) => step > (here() ?? -Infinity)) ?? here());
  const previous = (steps) => point(steps.findLast((step) => step < (here() ?? Infinity)) ?? here());
  // A zoom replaces the charts. The new ones get the cursor, so that the next key goes on from its step.
  function zoomKeepingCursor(first, last) {
    const step = here();
    zoom(first, last);
    pointAll(step);
  }
  function zoomBy(factor, extra) {
    const centre = clamp(here() ?? (from + to) / 2, from, to);
    zoomKeepingCursor(centre - (centre - from) * factor - extra, centre + (to - centre) * factor + extra);
  }
  const actions = {
    arrowright: () => next(stops()),
    arrowleft: () => previous(stops()),
    n: () => next(marked),
    p: () => previous(marked),
    home: () => point(stops()[0] ?? null),
    end: () => point(stops().at(-1) ?? null),
    enter: () => pick(here()),
    "+": () => zoomBy(0.5, 0),
    "-": () => zoomBy(2, 1),
    0: () => zoomKeepingCursor(-Infinity, Infinity),
  };
  element.addEventListener("keydown", (event) => {
    const action = actions[event.key.toLowerCase()];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
}

// A finding is a dashed line under a triangle. The pinned step has no name, and is a dotted line.
function paintMark({ context, toX, height }, { step, name }) {
  const x = toX(step);
  context.strokeStyle = context.fillStyle = name ? colours().bad : colours().text;
  context.lineWidth = 1;
  context.setLineDash(name ? [4, 3] : [1, 3]);
  context.stroke(new Path2D(`M${x} 0V${height}`));
  context.setLineDash([]);
  if (name) context.fill(new Path2D(`M${x - 5} -8h10l-5 8z`));
}

export function paintCross(context, x, y) {
  Object.assign(context, { strokeStyle: colours().bad, lineWidth: 1.6 });
  context.stroke(new Path2D(`M${x - 3} ${y - 3}l6 6m0 -6l-6 6`));
}
