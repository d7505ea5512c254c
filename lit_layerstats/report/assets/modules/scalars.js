// The loss, which stands above the layers, and the learning rate and the user's own numbers, which stand below them.

import { distinct, runs, scalarOf, unpack } from "report/data.js";
import { faint, h, present, toggle } from "report/dom.js";
import { linesChart } from "report/lines.js";
import { lineStyle } from "report/theme.js";
import { allChosen, drawn, go, isRatio, scrollTo } from "report/view.js";

const MOST_VALIDATION_LOSSES = 2;
const MOST_SCALARS = 4;
// Values that are this factor apart leave the lesser one flat on a linear axis.
const WIDE = 30;

const names = distinct(runs.flatMap((run) => run.scalars.map((scalar) => scalar.name)));
const wordsOf = (name) => name.toLowerCase().match(/[a-z]+|\d+/g) ?? [];
const hasWord = (name, words) => wordsOf(name).some((word) => words.includes(word));
const isRate = (name) => /^(\w+[_/])?(lr|learning_rate)([-_/].*)?$/i.test(name);
const isValidation = (name) => hasWord(name, ["val", "valid", "validation", "eval", "test", "dev"]);
const isTiming = (name) => hasWord(name, ["runtime", "second", "flos"]);
const hasOneValue = (name) =>
  runs.flatMap((run) => run.scalars).every((scalar) => scalar.name !== name || unpack(scalar.firsts).length < 2);

// Loops log the loss, the learning rate and the epoch under names of their own, beside the monitor's.
const ADDED_BY_LOOPS = ["logged", "train", "training", "step", "epoch"];
const bareName = (name) =>
  wordsOf(name)
    .filter((word) => !ADDED_BY_LOOPS.includes(word))
    .join("_");
const repeatsLoss = (name) => name !== "loss" && bareName(name) === "loss";
const repeatsRate = (name) => name !== "lr" && names.includes("lr") && isRate(name);
const isRepeat = (name) => repeatsRate(name) || (name.startsWith("logged_") && bareName(name) === "");

const isValidationLoss = (name) => isValidation(name) && hasWord(name, ["loss"]);
const losses = [
  ...names.filter((name) => name === "loss"),
  ...names.filter(repeatsLoss),
  ...names.filter(isValidationLoss),
];
const others = names.filter((name) => !losses.includes(name));

function rankOf(name) {
  if (name === "lr") return 0;
  if (isValidation(name)) return 1;
  return hasOneValue(name) ? 3 : 2;
}

// Under each key of the view: the names that the reader can turn on, and those that are on at first.
// The first of the losses is always drawn.
const CHOICES = {
  loss: {
    all: losses.slice(1),
    atFirst: losses.slice(1).filter(isValidationLoss).slice(0, MOST_VALIDATION_LOSSES),
  },
  scalar: {
    all: others,
    atFirst: others
      .filter((name) => !isRepeat(name) && !isTiming(name))
      .sort((a, b) => rankOf(a) - rankOf(b))
      .slice(0, MOST_SCALARS),
  },
};

function shownUnder(key) {
  const { all, atFirst } = CHOICES[key];
  const wanted = allChosen(key).length ? allChosen(key) : atFirst;
  return all.filter((name) => wanted.includes(name));
}

function chipsOf(key) {
  const shown = shownUnder(key);
  return CHOICES[key].all.map((name) => {
    const isOn = shown.includes(name);
    const next = isOn ? shown.filter((other) => other !== name) : [...shown, name];
    // An empty name stands for a choice of none.
    return toggle(`scalar ${name}`, name, isOn, () => go({ [key]: next.length ? next : "" }));
  });
}

// Every word, in lower case, must be in the name.
export const scalarsNamed = (words) => names.filter((name) => words.every((word) => name.toLowerCase().includes(word)));

// Makes other changes of the view too, and scrolls to the scalar's chart.
export function showScalar(name, changes = {}) {
  const isLoss = losses.includes(name);
  go({ ...changes, [isLoss ? "loss" : "scalar"]: name });
  scrollTo(isLoss ? "loss" : "scalars");
}

// A warm-up or a decay passes through small rates, which is no reason for a log scale. These are the rates that count:
// the median, and those that are held for two steps or more.
function lastingRates(rates) {
  const median = rates.toSorted((a, b) => a - b)[rates.length >> 1];
  return [median, ...rates.filter((rate, i) => rate === rates[i - 1])].filter((rate) => rate > 0);
}

function valuesThatCount(name, values) {
  if (isRate(name)) return lastingRates(values);
  // The loss of an easy batch may round to 0.
  return hasWord(name, ["loss"]) ? values.filter((value) => value !== 0) : values;
}

// A log scale suits positive numbers that span a wide range. Each of `lines` is a series under the scalar's name.
export function isScalarLog(lines) {
  const values = lines.map((line) => [...line.values].filter(Number.isFinite));
  const counted = values.flatMap((own) => valuesThatCount(lines[0].name, own));
  const low = counted.reduce((a, b) => Math.min(a, b), Infinity);
  return low > 0 && values.some((own) => own.some((value) => value > WIDE * low));
}

// A report of one run may have several scalars in a chart. With several runs, a chart has one scalar of each.
function chartOf(scalars, options) {
  const found = drawn().flatMap((each) =>
    present(scalars.map((name) => scalarOf(each.holder, name))).map((series) => ({ ...each, series })),
  );
  if (!found.length) return h("div", { class: "row" }, faint(`No drawn run has ${scalars[0]}.`), options.controls);
  const lines = found.map(({ series, name, place }, n) =>
    runs.length > 1 ? { ...series, name, style: lineStyle(place) } : { ...series, style: lineStyle(n) },
  );
  return linesChart({
    title: isRatio() ? `${scalars[0]}, as a ratio` : scalars[0],
    lines,
    isLog: isScalarLog(found.map(({ series }) => series)),
    marks: drawn().flatMap(({ run }) => run.findings),
    height: 110,
    ...options,
  });
}

export function lossSection() {
  if (!losses.length) return null;
  const main = { height: 140, controls: chipsOf("loss") };
  if (runs.length === 1) return chartOf([losses[0], ...shownUnder("loss")], main);
  return [chartOf([losses[0]], main), shownUnder("loss").map((name) => chartOf([name], {}))];
}

export function scalarsSection() {
  const heading = h("h2", null, "Learning rate and logged numbers");
  if (!names.length) return [heading, faint("No loss or other number was stored for these steps.")];
  if (!others.length) return null;
  const charts = shownUnder("scalar").map((name) => chartOf([name], {}));
  const hasChoice = others.length > 1 || !charts.length;
  return [heading, hasChoice && h("div", { class: "row chips" }, chipsOf("scalar")), charts];
}
