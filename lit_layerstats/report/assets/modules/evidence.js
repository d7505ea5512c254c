// Draws the small table that a finding carries: as lines over the steps, as bars, or as a grid of counts.

import { h, present } from "report/dom.js";
import { figure } from "report/figure.js";
import { linesChart } from "report/lines.js";
import { short } from "report/numbers.js";
import { lineStyle } from "report/theme.js";
import { isZoomed } from "report/view.js";

// About how many pixels wide one is, in a grid.
const CHARACTER = 7.5;

// `options` are for a chart over the steps.
export function evidenceChart(evidence, options) {
  const title = `Evidence: ${evidence.title}`;
  const draw = { bars: drawBars, grid: drawGrid }[evidence.kind];
  return h("div", { class: "carried" }, draw ? asText(title, evidence, draw) : overSteps(title, evidence, options));
}

function overSteps(title, { columns: steps, rows, levels, is_log: isLog }, options) {
  const lines = rows.map(([name, values], i) => ({
    name,
    steps,
    values: values.map((value) => value ?? Number.NaN),
    firsts: steps,
    lasts: steps,
    counts: steps.map(() => 1),
    style: lineStyle(i),
  }));
  const span = [steps[0], Math.max(steps.at(-1), options.restingStep)];
  return linesChart({
    title,
    lines,
    levels,
    isLog,
    alsoShown: isLog ? [] : [0],
    span: isZoomed() ? undefined : span,
    ...options,
  });
}

// These are made of elements, so their labels wrap on a phone, and a screen reader reads their numbers.
function asText(title, evidence, drawInto) {
  const { axis, columns, rows } = evidence;
  const numbers = () => [
    [axis || "what", ...rows.map(([name]) => name)],
    ...columns.map((column, i) => [column, ...rows.map(([, values]) => values[i])]),
  ];
  function draw(element, readout) {
    element.style.height = "auto";
    element.removeAttribute("tabindex");
    element.setAttribute("role", "group");
    element.setAttribute("aria-label", title);
    drawInto(element, readout, evidence);
  }
  return figure({ title, height: 0, numbers, draw });
}

function drawBars(element, readout, { columns, rows, levels }) {
  const all = [0, ...rows.flatMap(([, values]) => present(values)), ...levels.map(([, level]) => level)];
  const [low, high] = [Math.min(...all), Math.max(...all)];
  const percent = (value) => (100 * (value - low)) / (high - low || 1);
  const rules = () => levels.map(([, level]) => h("i", { class: "level", style: `left: ${percent(level)}%` }));

  function bar(value, row) {
    const [from, to] = [Math.min(0, value ?? 0), Math.max(0, value ?? 0)].map(percent);
    const style = `left: ${from}%; width: ${to - from}%; background: ${lineStyle(row).colour}`;
    const zero = h("i", { class: "zero", style: `left: ${percent(0)}%` });
    return [
      h("span", { class: "track" }, value ? h("i", { class: "bar", style }) : null, zero, rules()),
      h("b", null, short(value)),
    ];
  }
  function levelLabel([label, level]) {
    const place = percent(level);
    const style = place > 50 ? `text-align: right; padding-right: ${100 - place}%` : `padding-left: ${place}%`;
    return h("span", { class: "level-label", style }, `${label}: ${short(level)}`);
  }
  const groups = columns.map((label, i) => [
    h("span", { class: "label" }, label),
    rows.map(([, values], row) => bar(values[i], row)),
  ]);
  element.append(h("div", { class: "bars" }, levels.map(levelLabel), groups));
  if (rows.length < 2) return;
  const key = (row) => h("i", { class: "key", style: `background: ${lineStyle(row).colour}` });
  readout.append(...rows.map(([name], row) => h("span", null, key(row), name)));
}

function drawGrid(element, readout, { axis, columns, rows }) {
  const most = Math.max(...rows.flatMap(([, values]) => values));
  const longest = (texts) => CHARACTER * Math.max(...texts.map((text) => String(text).length));
  const room = element.clientWidth - Math.min(longest(rows.map(([name]) => name)), 0.4 * element.clientWidth);
  const width = room / columns.length;
  const stride = Math.ceil((longest(columns.flatMap((column) => String(column).split(" "))) + 4) / width);

  function cell(name, value, i) {
    const text = `${name}, ${axis} ${columns[i]}: ${short(value)}`;
    const point = () => readout.replaceChildren(text);
    const shade = `--shade: ${value ? 30 + (70 * value) / most : 0}%`;
    const hasText = value > 0 && most > 1 && width >= longest([most]) + 4;
    const attributes = { class: value > most / 2 ? "cell dark" : "cell", style: shade, onpointerenter: point };
    return h("span", { ...attributes, ...(value > 0 && { role: "img", "aria-label": text }) }, hasText && short(value));
  }
  element.append(
    h(
      "div",
      { class: "counts", style: `--columns: ${columns.length}` },
      rows.map(([name, values]) => [
        h("span", { class: "label" }, name),
        values.map((value, i) => cell(name, value, i)),
      ]),
      h("span"),
      columns.map((column, i) => h("span", { class: "tick" }, i % stride === 0 && String(column))),
      h("span", { class: "axis" }, axis),
    ),
  );
}
