// What a replay has learnt of a bad step: the operation, the line, the rows, and the path that the NaN took.

import { h } from "report/dom.js";

const MOST_ROWS = 24;
const REPLAYS = { true: "It happens again.", false: "It doesn't happen again." };

export function incidentOf({ op, line, code, rows, path, repeats, tensor }) {
  if (!op && !line && !rows && !path) return null;
  const source = code && h("pre", null, h("code", null, code));
  const facts = [
    ["Operation", op && h("code", null, op)],
    ["Line", line && [h("code", null, line), source]],
    [rows?.length === 1 ? "Row of the batch" : "Rows of the batch", rows && rowsInWords(rows)],
    ["Path", path && pathOf(path, tensor ?? op)],
    ["In a replay", REPLAYS[repeats]],
  ];
  const known = facts.filter(([, value]) => value);
  return h(
    "dl",
    { class: "incident" },
    known.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]),
  );
}

function rowsInWords(rows) {
  const more = rows.length > MOST_ROWS ? ` and ${rows.length - MOST_ROWS} more` : "";
  return rows.slice(0, MOST_ROWS).join(", ") + more;
}

// The last of `path` is what the NaN reached. `start` is where it was born, which may be the first module.
function pathOf(path, start) {
  const modules = path.slice(0, -1);
  const stops = start && start !== modules[0] ? [start, ...modules] : modules;
  return h(
    "ol",
    { class: "path" },
    stops.map((name, i) => h("li", { class: i === 0 && "born" }, h("span", null, name))),
    h("li", { class: "reached" }, h("span", null, path.at(-1))),
  );
}
