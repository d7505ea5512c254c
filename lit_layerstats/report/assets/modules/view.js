// What the reader has chosen to see. It lives in the URL's fragment, so that a link or a reload keeps it.

import { allSteps, contents, failedFirst, runs, statisticsOf, stepsIn } from "report/data.js";
import { download } from "report/dom.js";
import { clamp, nearest } from "report/numbers.js";

const DRAWN_AT_FIRST = 4;
// The samples on each side of a step that are left after a zoom to it, at most.
const NEAR = 20;
const listeners = [];
// The page as its file has it, before any section is built.
const original = document.documentElement.cloneNode(true);
// A file that was saved with its view opens on that view, unless the address has another.
const viewOfAddress = () => new URLSearchParams(location.hash.slice(1) || (original.dataset.view ?? ""));
let view = viewOfAddress();

export const chosen = (key) => view.get(key);
export const allChosen = (key) => view.getAll(key);
export const onChange = (listener) => listeners.push(listener);

// A value of null takes a key back to its default, and an array gives it several values.
export function go(changes) {
  for (const [key, value] of Object.entries(changes)) {
    view.delete(key);
    for (const each of [value ?? []].flat()) view.append(key, each);
  }
  // A notebook's frame has no address of its own.
  if (location.protocol !== "about:") history.pushState(null, "", `#${view}`);
  for (const listener of listeners) listener();
}

export function scrollTo(id) {
  document.getElementById(id).scrollIntoView();
}

// A link that names a part of the model opens on it, and so does one that is pasted over the page's address.
export function followAddress() {
  const place = () => ["source", "stat", "scope"].flatMap(allChosen).join();
  addEventListener("load", () => place() && scrollTo("layers"));
  addEventListener("hashchange", () => {
    const before = place();
    view = viewOfAddress();
    for (const listener of listeners) listener();
    if (place() && place() !== before) scrollTo("layers");
  });
}

export function saveWithView() {
  const copy = original.cloneNode(true);
  copy.dataset.view = view;
  download(`report ${contents.title}`, "html", `<!doctype html>\n${copy.outerHTML}`);
}

export function chosenNumber(key) {
  const number = Number.parseFloat(chosen(key));
  return Number.isFinite(number) ? number : null;
}

export function stepSpan() {
  const [from, to] = [chosenNumber("from") ?? allSteps[0], chosenNumber("to") ?? allSteps[1]];
  return [Math.min(from, to), Math.max(from, to)];
}

function spanning(from, to) {
  const first = Math.floor(from);
  const last = Math.ceil(to);
  return { from: first > allSteps[0] ? first : null, to: last < allSteps[1] ? last : null };
}

export const isZoomed = () => view.has("from") || view.has("to");
export const zoom = (from, to) => go(spanning(from, to));

const isInView = (step) => step >= stepSpan()[0] && step <= stepSpan()[1];

// The changes that pin a step, and undo a zoom that hides it.
export const showing = (step) => (isInView(step) ? { at: step } : { at: step, from: null, to: null });

// The changes that zoom to a step. They leave a third of the series' samples that are in view, or fewer, and always
// the step's neighbours.
export function stepsAround(series, step) {
  const steps = stepsIn([series], allSteps);
  if (!steps.length) return spanning(...allSteps);
  const inView = isInView(step) ? steps.filter(isInView) : steps;
  const reach = clamp(Math.floor(inView.length / 6), 1, NEAR);
  const middle = steps.indexOf(nearest(steps, step));
  const [first, last] = [middle - reach, middle + reach].map((i) => steps[clamp(i, 0, steps.length - 1)]);
  return spanning(Math.min(first, step), Math.max(last, step));
}

export const zoomTo = (series, step) => go({ ...stepsAround(series, step), at: step });

export function explore(changes) {
  go(changes);
  scrollTo("layers");
  document.getElementById("source")?.focus({ preventScroll: true });
}

// Shows one run alone, so that no chart is of another.
export function openInLayers(run, { source, statistic, scope, step }) {
  const alone = runs.length > 1 ? { run: run.name, mode: null } : {};
  explore({ ...alone, source, stat: statistic, scope, scale: null, ...showing(step) });
}

export function drawnRuns() {
  const named = runs.filter((run) => allChosen("run").includes(run.name));
  const atFirst = [runs[0], ...failedFirst(runs.slice(1))].slice(0, DRAWN_AT_FIRST);
  return named.length ? named : runs.filter((run) => atFirst.includes(run));
}

export const isRatio = () => chosen("mode") === "ratio" && runs.some((run) => run.comparison?.ratios);

// What the charts draw of each chosen run: the run itself, or its ratios to the baseline.
export function drawn() {
  const own = drawnRuns().map((run) => ({
    run,
    place: runs.indexOf(run),
    holder: isRatio() ? run.comparison?.ratios : run,
  }));
  return own
    .filter(({ holder }) => holder)
    .map((each) => ({ ...each, name: isRatio() ? `${each.run.name} / ${runs[0].name}` : each.run.name }));
}

// Ratios come with the runs' fractions of non-finite values, which mark samples and are no ratios themselves.
export function drawnStatistics(source) {
  const holders = drawn().map(({ holder }) => holder);
  return statisticsOf(holders, source).filter((statistic) => !isRatio() || statistic !== "nonfinite_frac");
}
