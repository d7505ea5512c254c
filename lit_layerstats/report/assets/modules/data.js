// The report's contents, and the series in them.

export const contents = JSON.parse(document.getElementById("contents").textContent);
export const { runs, glossary } = contents;
// An abandoned attempt is drawn like a run, but doesn't count as one.
export const currentRuns = runs.filter((run) => !run.isAbandoned);

// Runs keep their order among those that failed, and among the others.
export const failedFirst = (someRuns) => someRuns.toSorted((a, b) => b.hasFailed - a.hasFailed);

// What it means that a parameter has weights at a step, but nothing of one of these sources.
export const ABSENCES = new Map([
  ["grad", "no gradient"],
  ["update", "no update"],
]);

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

// A series has an entry for each column of its grid. Where the history has no value, or NaN, the value is NaN.
function rowOf(grid, statistic, row) {
  const [firsts, lasts, counts] = [grid.firsts, grid.lasts, grid.counts].map(unpack);
  const series = { steps: firsts, firsts, lasts, counts };
  const { length } = firsts;
  if (!(statistic in grid.statistics)) return { ...series, values: new Float32Array(length).fill(NaN) };
  const { values, offsets } = grid.statistics[statistic];
  const own = (packed) => unpack(packed).subarray(row * length, (row + 1) * length);
  const steps = offsets ? Float64Array.from(own(offsets)).map((offset, i) => firsts[i] + offset) : firsts;
  return { ...series, steps, values: own(values) };
}

// The series of the fraction of each sample that is NaN or infinite, if the grid has that.
const nonfiniteOf = (grid, row) => ("nonfinite_frac" in grid.statistics ? rowOf(grid, "nonfinite_frac", row) : null);

function gridOf(holder, source, scope) {
  return holder.grids.find((grid) => {
    if (grid.source !== source) return false;
    grid.rows ??= new Map(grid.scopes.map((name, row) => [name, row]));
    return grid.rows.has(scope);
  });
}

// `holder` is a run, or its ratios to the baseline.
export function seriesOf(holder, source, statistic, scope) {
  const grid = gridOf(holder, source, scope);
  if (!grid || !(statistic in grid.statistics)) return null;
  const row = grid.rows.get(scope);
  const isSudden = statistic === "nonfinite_frac";
  return { name: scope, ...rowOf(grid, statistic, row), nonfinite: isSudden ? null : nonfiniteOf(grid, row), isSudden };
}

// The series with its `absences`: the columns in which the source was sampled and this scope had nothing of it.
// `absent` says so in words, such as "no gradient". A scope that has weights gets a series even if it never had a value.
export function withAbsences(run, source, statistic, scope, absent) {
  const series = gridOf(run, source, scope)
    ? seriesOf(run, source, statistic, scope)
    : neverMeasured(run, source, scope);
  if (!series) return null;
  // A statistic may be undefined for a tensor that was measured. Its fraction of non-finite elements never is.
  const isLacking = (i) => Number.isNaN(series.values[i]) && !(series.nonfinite?.values[i] >= 0);
  const absences = new Uint8Array(series.values.length).map((_, i) => isLacking(i));
  return absences.includes(1) ? { ...series, absent, absences } : series;
}

// The same for a run's ratios to the baseline. A ratio may be missing for other reasons, so the runs themselves are asked.
export function ratiosWithAbsences(run, ...what) {
  const series = withAbsences(run.comparison.ratios, ...what);
  if (!series?.absences) return series;
  const [inBaseline, inRun] = [runs[0], run].map((own) => absencesAt(withAbsences(own, ...what), series.firsts));
  const absences = series.absences.map((isLacking, i) => isLacking && (inBaseline[i] || inRun[i]));
  return { ...series, absent: `${series.absent} in one run or both`, absences: absences.includes(1) ? absences : null };
}

// For each of some ascending steps, whether the series has an absence in the column of that step.
function absencesAt(series, steps) {
  if (!series) return [];
  let column = 0;
  return Array.from(steps, (step) => {
    while (series.lasts[column] < step) column++;
    return isAbsent(series, column);
  });
}

function neverMeasured(run, source, scope) {
  // A tensor that the page had no room for may well have been measured.
  if (!run.hasAllTensors && scope.includes("/")) return null;
  const grid = run.grids.find((each) => each.source === source);
  return grid && gridOf(run, "weight", scope) ? { name: scope, ...rowOf(grid, null, 0) } : null;
}

export function scalarOf(holder, name) {
  const grid = holder.scalars.find((each) => each.name === name);
  return grid ? { name, ...rowOf(grid, "value", 0), nonfinite: nonfiniteOf(grid, 0), isScalar: true } : null;
}

export const distinct = (items) => [...new Set(items)];
export const sourcesOf = (holders) => distinct(holders.flatMap((holder) => holder.grids.map((grid) => grid.source)));
const gridsOf = (holders, source) => holders.flatMap((holder) => holder.grids.filter((grid) => grid.source === source));
export const scopesOf = (holders, source) => new Set(gridsOf(holders, source).flatMap((grid) => grid.scopes));
export const statisticsOf = (holders, source) =>
  distinct(gridsOf(holders, source).flatMap((grid) => Object.keys(grid.statistics)));

// The scopes that have a value of the source, or are shown to lack one.
export const scopesAccountedFor = (holders, source) =>
  new Set([...scopesOf(holders, source), ...(ABSENCES.has(source) ? scopesOf(holders, "weight") : [])]);

export const isAbsent = (series, i) => series.absences?.[i] === 1;
export const isNonfinite = (series, i) => Math.abs(series.values[i]) === Infinity || series.nonfinite?.values[i] > 0;
const isMeasured = (series, i) => !Number.isNaN(series.values[i]) || isNonfinite(series, i);
export const hasSamples = (series) => series.values.some((_, i) => isMeasured(series, i));
// Null for an absence.
export const valueAt = (series, i) => (isAbsent(series, i) ? null : series.values[i]);
export const stepAt = (series, i) =>
  (Number.isNaN(series.values[i]) && isNonfinite(series, i) ? series.nonfinite : series).steps[i];

// The columns of a series that have a sample or an absence between two steps.
export function columnsIn(series, [from, to]) {
  const columns = [];
  for (let i = 0; i < series.steps.length; i++) {
    const step = stepAt(series, i);
    if (step >= from && step <= to && (isMeasured(series, i) || isAbsent(series, i))) columns.push(i);
  }
  return columns;
}

// The steps of those columns in any of the series, ascending.
export const stepsIn = (allSeries, span) =>
  distinct(allSeries.flatMap((series) => columnsIn(series, span).map((i) => stepAt(series, i)))).sort((a, b) => a - b);

export function nonfiniteSteps(series, [from, to]) {
  const steps = [];
  for (let i = 0; i < series.steps.length; i++) {
    if (isNonfinite(series, i)) steps.push((series.nonfinite?.values[i] > 0 ? series.nonfinite : series).steps[i]);
  }
  return steps.filter((step) => step >= from && step <= to);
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
