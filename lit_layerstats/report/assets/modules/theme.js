// Colours and dashes. Lines differ in both, and the ramp of the heatmaps also rises in lightness.

import { h } from "report/dom.js";
import { chosen } from "report/view.js";

export const darkness = matchMedia("(prefers-color-scheme: dark)");
export const isDark = () => (chosen("theme") ? chosen("theme") === "dark" : darkness.matches);

const LIGHT = {
  text: "#18202b",
  faint: "#58626f",
  grid: "#e8ebef",
  peer: "#a9b2be",
  bad: "#c21d38",
  card: "#ffffff",
  accent: "#1a5fc8",
  warning: "#c27400",
};
const DARK = {
  text: "#e6e9ee",
  faint: "#a0aab8",
  grid: "#2a313c",
  peer: "#626d7c",
  bad: "#ff8494",
  card: "#1b2028",
  accent: "#7db3ff",
  warning: "#f0c060",
};
const LINES = [
  ["#1a5fc8", "#7db3ff"],
  ["#c85f00", "#ffab5c"],
  ["#14804a", "#62d394"],
  ["#8a43c4", "#c79bf2"],
  ["#00808f", "#5bd0de"],
  ["#b03a7a", "#f291c4"],
  ["#7d6b00", "#d9c650"],
];
const DASHES = [[], [7, 3], [2, 3], [9, 3, 2, 3], [4, 4], [13, 4]];
// Stops of the viridis colour map, by Stéfan van der Walt and Nathaniel Smith.
const RAMP = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
];

export const colours = () => (isDark() ? DARK : LIGHT);
export const lineStyle = (i) => ({
  colour: LINES[i % LINES.length][Number(isDark())],
  dash: DASHES[i % DASHES.length],
  width: i ? 1.5 : 2.2,
});
export const peerStyle = () => ({ colour: colours().peer, dash: [], width: 1, isPeer: true });

export const shades = Array.from({ length: 256 }, (_, i) => {
  const place = (i / 255) * (RAMP.length - 1);
  const stop = Math.min(Math.floor(place), RAMP.length - 2);
  return RAMP[stop].map((channel, c) => Math.round(channel + (RAMP[stop + 1][c] - channel) * (place - stop)));
});

export function ramp(low, high) {
  const stops = RAMP.map((stop) => `rgb(${stop})`);
  return h(
    "span",
    null,
    low,
    h("span", { class: "ramp", style: `background: linear-gradient(90deg, ${stops})` }),
    high,
  );
}

export function swatch({ colour, dash, width }) {
  const canvas = h("canvas", { class: "swatch", width: 52, height: 20, "aria-hidden": "true" });
  const context = Object.assign(canvas.getContext("2d"), { strokeStyle: colour, lineWidth: 2 * width });
  context.setLineDash(dash.map((length) => 2 * length));
  context.stroke(new Path2D("M0 10H52"));
  return canvas;
}
