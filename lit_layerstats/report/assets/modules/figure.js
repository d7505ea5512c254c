// The frame around a chart: its caption, its readout, and its numbers as a table or a CSV file.

import { allSteps } from "report/data.js";
import { download, faint, fitTables, h, link, present, table } from "report/dom.js";
import { count, inFull } from "report/numbers.js";

const ROWS_IN_A_TABLE = 400;
const waiting = [];
// The keys of the charts whose tables are open. A table stays open when its chart is drawn again.
const openTables = new Set();

// `numbers` gives a header and rows. `draw` is called with the plot's and the readout's elements once they have a width.
// `key` names a chart whose title changes with the step. `controls` stand beside the title.
export function figure({ title, key = title, height, numbers, draw, notes = [], controls = [] }) {
  const plot = h("div", {
    class: "plot",
    style: `height: ${height}px`,
    tabindex: 0,
    role: "img",
    "aria-label": `${title}. The arrow keys read its values.`,
    "data-key": key,
  });
  const readout = h("div", { class: "readout" });
  plot.onfocus = () => readout.setAttribute("aria-live", "polite");
  plot.onblur = () => readout.removeAttribute("aria-live");
  waiting.push(() => draw(plot, readout));

  const tableHolder = h("div");
  const tableButton = link(`table ${key}`, "Table", () => {
    if (!openTables.delete(key)) openTables.add(key);
    showTable();
    fitTables();
  });
  function showTable() {
    tableButton.setAttribute("aria-expanded", openTables.has(key));
    tableHolder.replaceChildren(...(openTables.has(key) ? tableOf(numbers()) : []));
  }
  showTable();

  const caption = h(
    "figcaption",
    null,
    h("span", null, title),
    h("span", { class: "row controls stretch" }, controls),
    tableButton,
    link(`csv ${key}`, "CSV", () => download(title, "csv", csvOf(numbers()))),
  );
  const note = present(notes).join(" ");
  return h("figure", null, caption, plot, readout, note && faint(note), tableHolder);
}

export function drawFigures() {
  for (const draw of waiting.splice(0)) draw();
}

function tableOf([header, ...rows]) {
  const more = `These are the first ${ROWS_IN_A_TABLE} of ${count(rows.length, "row")}. Zoom in, or save the CSV file.`;
  return present([table(header, rows.slice(0, ROWS_IN_A_TABLE)), rows.length > ROWS_IN_A_TABLE && faint(more)]);
}

// A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.
function csvField(cell) {
  if (typeof cell === "number") return inFull(cell);
  return cell ? `"${cell.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"` : "";
}

const csvOf = (rows) => rows.map((row) => `${row.map(csvField).join(",")}\r\n`).join("");

export function sharingNote(allSeries, [from, to]) {
  let most = 1;
  for (const { counts, firsts, lasts } of allSeries) {
    for (let i = 0; i < counts.length; i++) if (lasts[i] >= from && firsts[i] <= to) most = Math.max(most, counts[i]);
  }
  const hint = "Zoom in, and make the report again with --steps for all of them.";
  const flag = `A report with --steps ${Math.ceil(from)}:${Math.floor(to)} has them all, as far as they fit.`;
  const isZoomed = from > allSteps[0] || to < allSteps[1];
  return (
    most > 1 && `Up to ${most} samples share a column, which shows what stands out in it. ${isZoomed ? flag : hint}`
  );
}
