// The report's contents, and the series in them.

export const contents = JSON.parse(document.getElementById("contents").textContent);
export const { runs, glossary } = contents;
// An abandoned attempt is drawn like a run, but doesn't count as one.
export const currentRuns = runs.filter((run) => !run.isAbandoned);

const unpacked = new WeakMap();

// An array is decoded when it is first needed.
export function unpack(packed) {
  if (!unpacked.has(packed)) {
    const text = atob(packed[1]);
    const bytes = new Uint8Array(text.length);
    for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
    unpacked.set(packed, new globalThis[`${packed[0]}Array`](bytes.buffer));
  }
  return unpacked.get(packed);
}

// A series has an entry for each column. A value of NaN was not measured; an infinite one was NaN or infinite.
function rowOf(grid, statistic, row) {
  const { values, offsets } = grid.statistics[statistic];
  const [firsts, lasts, counts] = [grid.firsts, grid.lasts, grid.counts].map(unpack);
  const own = (packed) => unpack(packed).subarray(row * firsts.length, (row + 1) * firsts.length);
  const steps = offsets ? Float64Array.from(own(offsets)).map((offset, i) => firsts[i] + offset) : firsts;
  return { steps, values: own(values), firsts, lasts, counts };
}

// `holder` is a run, or its ratios to the baseline. `spoilt` has the share of each sample that is NaN or infinite.
export function seriesOf(holder, source, statistic, scope) {
  for (const grid of holder.grids) {
    if (grid.source !== source || !(statistic in grid.statistics)) continue;
    grid.rows ??= new Map(grid.scopes.map((name, row) => [name, row]));
    if (!grid.rows.has(scope)) continue;
    const row = grid.rows.get(scope);
    const isMarked = "nonfinite_frac" in grid.statistics && statistic !== "nonfinite_frac";
    return {
      name: scope,
      ...rowOf(grid, statistic, row),
      spoilt: isMarked && rowOf(grid, "nonfinite_frac", row),
      isSudden: statistic === "nonfinite_frac",
    };
  }
  return null;
}

// The series with 0 at each sample of the run at which it has no value.
export function withZeros(run, source, statistic, scope) {
  const own = seriesOf(run, source, statistic, scope);
  if (own) return { ...own, values: own.values.map((value) => (Number.isNaN(value) ? 0 : value)) };
  const grid = run.grids.find((each) => each.source === source && statistic in each.statistics);
  if (!grid) return null;
  const other = rowOf(grid, statistic, 0);
  return { ...other, name: scope, steps: other.firsts, values: new Float64Array(other.firsts.length) };
}

export function scalarOf(holder, name) {
  const grid = holder.scalars.find((each) => each.name === name);
  return grid ? { name, ...rowOf(grid, "value", 0) } : null;
}

export const distinct = (items) => [...new Set(items)];
export const sourcesOf = (holders) => distinct(holders.flatMap((holder) => holder.grids.map((grid) => grid.source)));
const gridsOf = (holders, source) => holders.flatMap((holder) => holder.grids.filter((grid) => grid.source === source));
export const scopesOf = (holders, source) => new Set(gridsOf(holders, source).flatMap((grid) => grid.scopes));
export const statisticsOf = (holders, source) =>
  distinct(gridsOf(holders, source).flatMap((grid) => Object.keys(grid.statistics)));

export const isSpoilt = (series, i) => series.values[i] === Infinity || series.spoilt?.values?.[i] > 0;
export const isMeasured = (series, i) => !Number.isNaN(series.values[i]) || isSpoilt(series, i);
export const stepAt = (series, i) =>
  (Number.isNaN(series.values[i]) && isSpoilt(series, i) ? series.spoilt : series).steps[i];

// The columns of a series that have a sample between two steps.
export function columnsIn(series, [from, to]) {
  const columns = [];
  for (let i = 0; i < series.steps.length; i++) {
    if (isMeasured(series, i) && stepAt(series, i) >= from && stepAt(series, i) <= to) columns.push(i);
  }
  return columns;
}

export function nearestColumn(series, step, span = [-Infinity, Infinity]) {
  const distance = (i) => Math.abs(stepAt(series, i) - step);
  return columnsIn(series, span).reduce(
    (best, i) => (best === undefined || distance(i) < distance(best) ? i : best),
    undefined,
  );
}

// The first and the last charted step of some runs, or null if they have none.
export function stepsOf(holders) {
  const ends = holders
    .flatMap((run) => [...run.grids, ...run.scalars])
    .map((grid) => [unpack(grid.firsts)[0], unpack(grid.lasts).at(-1)]);
  return ends.length ? ends.reduce(([from, to], [first, last]) => [Math.min(from, first), Math.max(to, last)]) : null;
}

export const allSteps = stepsOf(runs);
