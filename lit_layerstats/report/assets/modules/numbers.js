// Numbers as text, and the scales on which they are drawn.

// The infinities are written as pandas reads them.
export const inFull = (value) => String(value).replace("Infinity", "inf");
export const short = (value) => withDigits(value, 4);

function withDigits(value, digits) {
  if (value === null) return "none";
  if (!Number.isFinite(value)) return inFull(value);
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? rounded.toExponential().replace("e+", "e") : String(rounded);
}

// Every digit that the page holds.
export function exact(values, i) {
  const value = values[i];
  return values instanceof Float32Array ? Number(value.toPrecision(8)) : value;
}

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
export const nearest = (values, wanted) =>
  values.reduce((best, value) => (Math.abs(value - wanted) < Math.abs(best - wanted) ? value : best));
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// A place on a scale is the value itself or its logarithm. What has no place gets null.
// A value of null is a sample that lacks the number, such as a layer with no gradient.
export function scaleFor(values, wantsLog) {
  const isLog = wantsLog && values.some((value) => value > 0 && value < Infinity);
  function place(value) {
    if (!Number.isFinite(value)) return null;
    if (!isLog) return value;
    return value > 0 ? Math.log10(value) : null;
  }
  let low = Infinity;
  let high = -Infinity;
  for (const value of values) {
    const own = place(value);
    if (own === null) continue;
    low = Math.min(low, own);
    high = Math.max(high, own);
  }
  const isEmpty = low > high;
  return {
    isLog,
    isEmpty,
    low: isEmpty ? 0 : low,
    high: isEmpty ? 0 : high,
    hasZeros: isLog && values.includes(0),
    hasNegatives: isLog && values.some((value) => value < 0 && value > -Infinity),
    hasAbsences: values.includes(null),
    place,
    value: (own) => (isLog ? 10 ** own : own),
  };
}

// What a chart with a value axis has to say of it.
export const scaleNotes = (scale) =>
  scale.hasNegatives ? ['Negative values have no place on a log scale, and stand at "< 0".'] : [];

function roundSteps(low, high, most) {
  const rough = (high - low) / most;
  const step = [1, 2, 5, 10]
    .map((factor) => factor * 10 ** Math.floor(Math.log10(rough)))
    .find((each) => each >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.max(0, Math.floor(high / step) - first + 1) }, (_, i) => (first + i) * step);
}

// The places of round values. One alone would not tell the scale, so there are more than `most` where it takes that.
export function ticks(scale, low, high, most) {
  const places = roundPlaces(scale, low, high, most);
  return places.length > 1 ? places : roundPlaces(scale, low, high, 2 * most);
}

function roundPlaces(scale, low, high, most) {
  if (!scale.isLog) return roundSteps(low, high, most);
  if (high - low < 0.8)
    return roundSteps(10 ** low, 10 ** high, most)
      .filter((value) => value > 0)
      .map(Math.log10);
  if (high - low > most / 2) return roundSteps(low, high, Math.min(most, high - low));
  const decades = roundSteps(Math.floor(low), Math.ceil(high), Math.ceil(high) - Math.floor(low));
  const factors = high - low > most / 3 ? [1, 3] : [1, 2, 5];
  return decades
    .flatMap((decade) => factors.map((factor) => decade + Math.log10(factor)))
    .filter((place) => place >= low && place <= high);
}

// With as many digits as tell the values apart.
export function tickLabels(values) {
  let labels = values.map(short);
  for (let digits = 5; digits <= 12 && new Set(labels).size < labels.length; digits++) {
    labels = values.map((value) => withDigits(value, digits));
  }
  return labels;
}
