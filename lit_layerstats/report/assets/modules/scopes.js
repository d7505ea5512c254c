// How scopes hang together: from the model to layers, components and single tensors, heads and experts.

import { distinct, runs } from "report/data.js";

export const known = new Map(
  runs.flatMap((run) => run.scopes.map(([name, component, path]) => [name, { component, path }])),
);
const names = [...known.keys()];

export const isPool = (scope) => scope === "model" || scope.startsWith("global_");

// The names of the pools don't explain themselves. Null for any other scope.
export function meaningOf(scope) {
  if (scope === "model") return "every parameter";
  if (scope === "global_global") return "all hidden layers together (for parameters, without the biases)";
  return isPool(scope) ? `the ${scope.replace("global_", "")} parts of all hidden layers together` : null;
}

const isOwnName = (scope) => /^(module|recorded)\//.test(scope);
// A part is a layer, what stands outside the layers, or a module or tensor that the user has named.
const partOf = (scope) => (isOwnName(scope) ? scope : scope.split("/")[0]);
const isLayer = (scope) => !isPool(scope) && !isOwnName(scope) && /^[^/]*_\d+$/.test(scope);

// The scopes from the part down to this one. A component is among them even if nothing was measured for it as a whole.
export const trailOf = (scope) =>
  isOwnName(scope) ? [scope] : scope.split("/").map((_, i, all) => all.slice(0, i + 1).join("/"));
const places = new Set(names.flatMap(trailOf));
export const isPlace = (scope) => places.has(scope);

// What lies inside a scope, in the model's order. The model, which is null, holds its parts.
export function inside(scope) {
  if (scope === null || scope === "model") return distinct(names.filter((name) => !isPool(name)).map(partOf));
  if (scope === "global_global") return names.filter(isLayer);
  if (isPool(scope)) return names.filter((name) => !isPool(name) && `global_${known.get(name).component}` === scope);
  return names.filter((name) => name.startsWith(`${scope}/`));
}

export const pools = () => names.filter(isPool).sort((a, b) => (b === "model") - (a === "model"));

// The scope and those like it: the same tensor in the other layers, or all the layers.
export function alike(scope) {
  if (isPool(scope) || isOwnName(scope)) return names.filter(isPool(scope) ? isPool : isOwnName);
  const rest = scope.slice(partOf(scope).length);
  if (!rest) return inside(null).filter((name) => !isOwnName(name));
  return names.filter((name) => name === partOf(name) + rest && (name === scope || isLayer(partOf(name))));
}

// Without the beginning and the end that all of them share.
export function shortLabels(scopes) {
  const pieces = scopes.map((scope) => scope.split("/"));
  const isShared = (at) =>
    pieces.length > 0 && pieces.every((own) => own.length > 1 && own.at(at) === pieces[0].at(at));
  while (isShared(0)) for (const own of pieces) own.shift();
  while (isShared(-1)) for (const own of pieces) own.pop();
  return pieces.map((own) => own.join("/"));
}

const textOf = (scope) => `${scope} ${known.get(scope).path ?? ""}`.toLowerCase();
const phraseOf = (text) => ` ${text.replace(/[\s._/]+/g, " ").trim()} `;

// Every word, in lower case, must be in the scope's name or in the path of its parameter or module. Scopes come first
// that have the words whole and in a row, so "layer 3" leads to layer_3 and not to layer_30 or to a head_3.
export function scopesNamed(words) {
  const found = names.filter((name) => words.every((word) => textOf(name).includes(word)));
  const phrases = [words.join(" "), ...words].map(phraseOf);
  const fit = (name) => phrases.filter((phrase) => phraseOf(textOf(name)).includes(phrase)).length;
  const fits = new Map(found.map((name) => [name, fit(name)]));
  return found.sort((a, b) => fits.get(b) - fits.get(a));
}

// At most `most` of the scopes, evenly spread.
export const someOf = (scopes, most) =>
  distinct(
    Array.from(
      { length: Math.min(most, scopes.length) },
      (_, i) => scopes[Math.round((i * (scopes.length - 1)) / Math.max(1, Math.min(most, scopes.length) - 1))],
    ),
  );
