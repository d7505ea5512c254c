// Turns what a mouse or fingers do on a chart into pointing, picking and zooming.

import { h } from "report/dom.js";
import { clamp } from "report/numbers.js";

// In pixels, how far a pointer may slip in a click or a tap.
const MOUSE_SLIP = 4;
const FINGER_SLIP = 12;
const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);

function dragged({ start, now }, width, slip) {
  const [left, right] = [start.x, now.x].map((x) => clamp(x, 0, width)).sort((a, b) => a - b);
  return right - left > slip ? [left, right] : null;
}

// What was under the two fingers stays under them.
function pinched(first, second, width) {
  const apart = (when) => Math.max(FINGER_SLIP, distance(first[when], second[when]));
  const middle = (when) => (first[when].x + second[when].x) / 2;
  const factor = apart("start") / apart("now");
  const left = middle("start") - middle("now") * factor;
  return [left, left + width * factor];
}

// `surface` takes the gestures. Each place is an `x` and a `y` in pixels from the corner of `area`, which lies in it.
// A finger can't hover, so its first tap points, and a second one at the same place picks.
export function followGestures(surface, area, { point, leave, pick, zoom }) {
  const selection = h("div", { class: "selection", hidden: true });
  const pressed = new Map();
  let isTouch = false;
  let released = null;
  let lastTap = null;
  area.append(selection);

  function placeOf({ clientX, clientY }) {
    const { left, top } = area.getBoundingClientRect();
    return { x: clientX - left, y: clientY - top };
  }
  function selected() {
    const [first, second] = pressed.values();
    if (second) return pinched(first, second, area.clientWidth);
    return dragged(first, area.clientWidth, isTouch ? FINGER_SLIP : MOUSE_SLIP);
  }
  function showSelection(ends) {
    selection.hidden = !ends;
    if (!ends) return;
    const [left, right] = ends.map((x) => clamp(x, 0, area.clientWidth));
    Object.assign(selection.style, { left: `${left}px`, width: `${right - left}px` });
  }
  function cancel() {
    pressed.clear();
    showSelection(null);
  }

  surface.onpointerdown = (event) => {
    if (event.button !== 0) return;
    isTouch = event.pointerType !== "mouse";
    released = null;
    pressed.set(event.pointerId, { start: placeOf(event), now: placeOf(event) });
    surface.setPointerCapture(event.pointerId);
  };
  surface.onpointermove = (event) => {
    if (event.pointerType === "mouse") point(placeOf(event));
    if (!pressed.has(event.pointerId)) return;
    pressed.get(event.pointerId).now = placeOf(event);
    showSelection(selected());
  };
  surface.onpointerup = (event) => {
    if (!pressed.has(event.pointerId)) return;
    const ends = selected();
    cancel();
    if (ends) zoom(...ends);
    else released = placeOf(event);
  };
  surface.onpointercancel = cancel;
  surface.onpointerleave = (event) => {
    if (event.pointerType === "mouse") leave();
  };
  // Picking waits for the click, which would otherwise land on whatever has taken the chart's place.
  surface.onclick = () => {
    if (!released) return;
    const isFirstTap = isTouch && !(lastTap && distance(lastTap, released) <= FINGER_SLIP);
    lastTap = released;
    point(released);
    if (!isFirstTap) pick(released);
  };
}
