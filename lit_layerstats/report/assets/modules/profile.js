// A statistic from the input to the output, at one step.

import { categoriesChart } from "report/categories.js";
import { distinct, isNonfinite, nearestColumn } from "report/data.js";
import { present } from "report/dom.js";
import { nonfiniteText, sampleAt, tableOfSamples } from "report/samples.js";

// Each of `groups` has a name, a style and a series for each of `scopes`, or null. The sample nearest to `step` is drawn.
export function profileChart({ title, scopes, labels, groups, step, ...options }) {
  const samples = groups.map(({ name, series }) =>
    series.map((own, n) => {
      const i = own ? nearestColumn(own, step) : undefined;
      return i === undefined ? null : { ...sampleAt(own, i), group: name, scope: scopes[n] };
    }),
  );
  const all = present(samples);
  if (!all.length) return null;
  const steps = distinct(all.map((sample) => sample.step)).sort((a, b) => a - b);
  const lines = groups.map(({ name, style }, n) => ({
    name,
    style,
    points: samples[n].map((sample) => sample && pointOf(sample, steps.length > 1)),
  }));
  const absent = all.find((sample) => sample.absent)?.absent;
  const columns = [
    ["series", ({ group }) => group],
    ["scope", ({ scope }) => scope],
  ];
  return categoriesChart({
    ...options,
    key: `${title} at a step`,
    title: `${title} at ${steps.length > 1 ? `steps ${steps[0]} to ${steps.at(-1)}` : `step ${steps[0]}`}`,
    labels,
    lines,
    numbers: () => tableOfSamples(all, columns),
    notes: [
      all.some(({ series, column }) => isNonfinite(series, column)) && "× marks NaN or infinite values.",
      absent && `"none" is a sample with ${absent}.`,
    ],
  });
}

function pointOf({ series, column, step, absent }, namesStep) {
  const remarks = present([absent, nonfiniteText(series, column), namesStep && `step ${step}`]);
  return {
    value: absent ? null : series.values[column],
    hasCross: isNonfinite(series, column),
    remark: remarks.length ? ` (${remarks.join(", ")})` : "",
  };
}
