// What a series holds at a step, in words and as a row of a table. Every chart says it in the same way.

import { columnsIn, isAbsent, stepAt } from "report/data.js";
import { exact, short } from "report/numbers.js";

// A sample has its `step`, and its `value` and `fraction` of non-finite elements, each null if the page has none.
// A column that samples share may have its value from one of them and its greatest fraction from another.
export function sampleAt(series, i, step = stepAt(series, i)) {
  const { values, steps, nonfinite, counts } = series;
  const fraction = nonfinite?.steps[i] === step && nonfinite.values[i] >= 0 ? exact(nonfinite.values, i) : null;
  const hasValue = steps[i] === step && !Number.isNaN(values[i]);
  const isMeasuredNaN = fraction > 0 && (counts[i] === 1 || series.isScalar);
  const value = hasValue || isMeasuredNaN ? exact(values, i) : null;
  return { series, column: i, step, value, fraction, absent: isAbsent(series, i) ? series.absent : null };
}

function samplesIn(series, span) {
  const samples = columnsIn(series, span).map((i) => sampleAt(series, i));
  const taken = new Set(samples.map(({ step }) => step));
  for (const [i, step] of series.nonfinite?.steps.entries() ?? []) {
    const isLeftOut = series.nonfinite.values[i] > 0 && !taken.has(step);
    if (isLeftOut && step >= span[0] && step <= span[1]) samples.push(sampleAt(series, i, step));
  }
  return samples.sort((a, b) => a.step - b.step);
}

// Such as "64% non-finite", or "" if all is finite. A scalar's value says that itself.
export function nonfiniteText(series, i) {
  if (series.isScalar || !(series.nonfinite?.values[i] > 0)) return "";
  const step = series.nonfinite.steps[i];
  const where = step === stepAt(series, i) ? "" : ` at step ${step}`;
  return `${short(100 * series.nonfinite.values[i])}% non-finite${where}`;
}

export function valueText(series, i) {
  if (i === undefined) return "none";
  if (isAbsent(series, i)) return series.absent;
  const value = series.values[i];
  const remark = nonfiniteText(series, i);
  if (!remark) return short(value);
  return Number.isNaN(value) ? remark : `${short(value)} (${remark})`;
}

function noteOf({ value, fraction, absent }) {
  if (absent) return absent;
  return value === null && fraction > 0 ? "NaN or infinite values" : null;
}

// A header and rows. `labels` are the columns before the step, each a name and a function of a sample.
export function tableOfSamples(samples, labels) {
  const columns = [...labels, ["step", ({ step }) => step], ["value", ({ value }) => value]];
  if (samples.some(({ series, fraction }) => fraction > 0 && !series.isScalar)) {
    columns.push(["nonfinite_frac", ({ fraction }) => fraction]);
  }
  if (samples.some(noteOf)) columns.push(["note", noteOf]);
  if (samples.some(({ series, column }) => series.counts[column] > 1)) {
    columns.push(
      ["samples in the column", ({ series, column }) => series.counts[column]],
      ["column from", ({ series, column }) => series.firsts[column]],
      ["column to", ({ series, column }) => series.lasts[column]],
    );
  }
  return [columns.map(([name]) => name), ...samples.map((sample) => columns.map(([, cell]) => cell(sample)))];
}

export function numbersOf(allSeries, span) {
  const samples = allSeries.flatMap((series) => samplesIn(series, span));
  return tableOfSamples(samples, [["series", ({ series }) => series.name]]);
}
