// How the values of one scope are spread, over steps.

import { cellAround, cellsPlot } from "report/cells.js";
import { distinct, unpack } from "report/data.js";
import { h } from "report/dom.js";
import { figure } from "report/figure.js";
import { count, nearest, short } from "report/numbers.js";
import { ramp, shades } from "report/theme.js";
import { stepSpan } from "report/view.js";

const DECADES_OF_SHARES = 5;

// The ends of the values in an octave. Octave 0 holds zeros, and a negative one negative values.
const endsOf = (octave) =>
  [128, 127].map((bias) => Math.sign(octave) * 2 ** (Math.abs(octave) - bias)).sort((a, b) => a - b);

function binsOf(series, [from, to]) {
  const [steps, octaves, counts] = [series.steps, series.octaves, series.counts].map(unpack);
  const bins = Array.from(steps, (step, i) => ({ step, octave: octaves[i], count: counts[i] })).filter(
    ({ step }) => step >= from && step <= to,
  );
  const totals = new Map();
  for (const bin of bins) totals.set(bin.step, (totals.get(bin.step) ?? 0) + bin.count);
  return bins.map((bin) => ({ ...bin, share: bin.count / totals.get(bin.step) }));
}

export function histogramChart({ title, histograms, series, marks, events }) {
  const bins = binsOf(series, stepSpan());
  if (!bins.length) return null;
  const sizes = distinct(bins.map((bin) => Math.abs(bin.octave)).filter(Boolean));
  const upwards = Array.from(
    { length: sizes.length && Math.max(...sizes) - Math.min(...sizes) + 1 },
    (_, i) => Math.min(...sizes) + i,
  );
  const octaves = [...upwards.toReversed(), 0, ...upwards.map((octave) => -octave)];
  const steps = distinct(bins.map((bin) => bin.step));

  function paint({ context, toX, height }) {
    const tall = height / octaves.length;
    const cellAt = (step, i) => cellAround(toX, { first: step, before: steps[i - 1], after: steps[i + 1] });
    const cells = new Map(steps.map((step, i) => [step, cellAt(step, i)]));
    for (const { step, octave, share } of bins) {
      const [left, size] = cells.get(step);
      const shade = Math.round(Math.max(0, 1 + Math.log10(share) / DECADES_OF_SHARES) * (shades.length - 1));
      context.fillStyle = `rgb(${shades[shade]})`;
      context.fillRect(left, Math.floor(octaves.indexOf(octave) * tall), size, Math.ceil(tall));
    }
  }
  function draw(element, readout) {
    const text = h("span");
    readout.append(ramp(`${100 / 10 ** DECADES_OF_SHARES}%`, "100% of the values"), text);
    cellsPlot(element, {
      labels: octaves.map((octave) =>
        short(Number((Math.sign(octave) * 2 ** (Math.abs(octave) - 127)).toPrecision(2))),
      ),
      firstRow: upwards.length,
      marks,
      events,
      paint,
      stops: () => steps,
      read(pointed, row) {
        const step = nearest(steps, pointed ?? steps.at(-1));
        const share = bins.find((bin) => bin.step === step && bin.octave === octaves[row])?.share ?? 0;
        text.replaceChildren(
          `${distinct(endsOf(octaves[row]).map(short)).join(" to ")}: `,
          h("b", null, `${short(100 * share)}%`),
          ` at step ${step}`,
        );
      },
    });
  }
  const some = `It has ${histograms.shown} of ${count(histograms.stored, "stored step")}; a report with --steps has more.`;
  const numbers = () => [
    ["step", "from", "to", "count"],
    ...bins.map((bin) => [bin.step, ...endsOf(bin.octave), bin.count]),
  ];
  return figure({
    title,
    height: 280,
    draw,
    numbers,
    notes: ["Each row is a factor of 2.", histograms.shown < histograms.stored && some],
  });
}
