// Builds elements. Strings only ever become text nodes, so no name is read as markup.

import { inFull } from "report/numbers.js";

export function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

export const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
export const faint = (...children) => h("p", { class: "faint" }, children);

// Messages put code between backticks. A backtick inside a word, or without a partner, stays as it is.
const CODE = /(?<!\w)`(\S.*?)`(?!\w)/;
export const withCode = (text) => text.split(CODE).map((piece, i) => (i % 2 ? h("code", null, piece) : piece));

// `key` lets a control keep the focus when its section is built again.
export const button = (key, label, onclick, attributes) =>
  h("button", { type: "button", "data-key": key, onclick, ...attributes }, label);
export const link = (key, label, onclick) => button(key, label, onclick, { class: "link" });
export const toggle = (key, label, isOn, onclick) => button(key, label, onclick, { "aria-pressed": String(isOn) });

export function select(key, choices, value, choose) {
  const options = choices.map((choice) => h("option", { value: choice, selected: choice === value }, choice));
  return h("select", { id: key, "data-key": key, onchange: (event) => choose(event.target.value) }, options);
}

const textOf = (cell) => (typeof cell === "number" ? inFull(cell) : cell);

export function table(header, rows) {
  const head = h(
    "tr",
    null,
    header.map((name) => h("th", null, name)),
  );
  const cellOf = (cell, i) =>
    h("td", { "data-label": header[i], class: typeof cell === "number" && "number" }, textOf(cell));
  const body = rows.map((row) => h("tr", null, row.map(cellOf)));
  return h("div", { class: "scroll", tabindex: 0 }, h("table", null, h("thead", null, head), h("tbody", null, body)));
}

// A table that is too wide would cut the exponent off a number. Such a table wraps each row, with a label on each cell.
export function fitTables() {
  const tables = [...document.querySelectorAll(".scroll > table")];
  const tooWide = tables.filter((own) => own.offsetWidth > own.parentElement.clientWidth);
  for (const own of tooWide) own.classList.add("wrapped");
}

export function download(name, extension, text) {
  const href = URL.createObjectURL(new Blob([text], { type: `text/${extension}` }));
  const words = name.match(/[\p{L}\p{M}\p{N}_]+/gu) ?? ["chart"];
  h("a", { href, download: `${words.join("-")}.${extension}` }).click();
  URL.revokeObjectURL(href);
}
