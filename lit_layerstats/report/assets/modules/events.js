// The marks on the step axis: skipped steps, resumes and abandoned attempts.

import { allSteps, distinct, runs } from "report/data.js";
import { h, link } from "report/dom.js";
import { count } from "report/numbers.js";
import { colours } from "report/theme.js";
import { drawnRuns, go, showing } from "report/view.js";

// In pixels, the room that the marks take between a chart and its steps.
export const EVENT_HEIGHT = 11;

// Each kind has a shape of its own as well as a colour. They are painted in this order.
const KINDS = {
  abandoned: {
    colour: "faint",
    shape: (left, right) => `M${left - 1} 2h2v4H${right - 1}v-4h2v8H${left - 1}z`,
  },
  skipped: {
    colour: "warning",
    shape: (left, right) => `M${left - 1.5} 1H${right + 1.5}v9H${left - 1.5}z`,
  },
  resumed: {
    colour: "accent",
    shape: (left) => `M${left} 0l5.5 10h-11z`,
  },
};

export function eventsOf(someRuns) {
  const named = (run, event) => (runs.length > 1 ? { ...event, label: `${run.name}: ${event.label}` } : event);
  return someRuns.flatMap((run) => run.events.map((event) => named(run, event))).sort((a, b) => a.first - b.first);
}

export const eventsIn = (events, [from, to]) => events.filter(({ first, last }) => last >= from && first <= to);

function paintShape(context, kind, left, right) {
  context.fillStyle = colours()[KINDS[kind].colour];
  context.fill(new Path2D(KINDS[kind].shape(left, right)));
}

export function paintEvents({ context, toX, height }, events, [from, to]) {
  context.save();
  context.translate(0, height + 1);
  for (const kind of Object.keys(KINDS)) {
    for (const { first, last } of events.filter((event) => event.kind === kind)) {
      paintShape(context, kind, toX(Math.max(first, from)), toX(Math.min(last, to)));
    }
  }
  context.restore();
}

function icon(kind) {
  const canvas = h("canvas", { class: "icon", width: 40, height: 22, "aria-hidden": "true" });
  const context = canvas.getContext("2d");
  context.scale(2, 2);
  const [left, right] = kind === "abandoned" ? [2, 18] : [10, 10];
  paintShape(context, kind, left, right);
  return canvas;
}

export function eventLegend(events) {
  const kinds = distinct(events.map((event) => event.kind));
  const entries = kinds.map((kind) => h("span", null, icon(kind), kind));
  return h("div", { class: "legend faint" }, entries);
}

// Every mark in words. Each is a button that pins its first step.
export function eventList() {
  const events = eventsOf(drawnRuns());
  if (!events.length) return null;
  const items = events.map(({ kind, first, label }, i) => {
    const isCharted = first >= allSteps[0] && first <= allSteps[1];
    return h("li", null, icon(kind), isCharted ? link(`event ${i}`, label, () => go(showing(first))) : label);
  });
  const kinds = distinct(events.map((event) => event.kind)).join(", ");
  const summary = h("summary", null, `${count(events.length, "mark")} on the step axis: ${kinds}`);
  return h("details", null, summary, h("ul", { class: "scroll" }, items));
}
