// A change of the view replaces whole sections. This keeps the reader's focus, place and clicks across that.

import { present } from "report/dom.js";

const CONTROLS = "button, summary, input, select, .plot";
const keyOf = (control) => control.dataset.key ?? control.textContent;
const homeOf = (element) => element.closest("main > *");

// The control that stands where another stood before its section was built again.
const successorOf = (control, home) =>
  [...home.querySelectorAll(CONTROLS)].find((other) => keyOf(other) === keyOf(control));

// What was unfolded in the section stays so, and a long list of choices stays scrolled.
export function rebuild(section, build) {
  const summaries = () => [...section.querySelectorAll("details > summary")];
  const wasOpen = new Map(summaries().map((summary) => [keyOf(summary), summary.parentElement.open]));
  const lists = () => [...section.querySelectorAll(".chips:not(#inside)")];
  const scrolled = lists().map((list) => list.scrollTop);
  section.replaceChildren(...present([build()]));
  for (const [i, list] of lists().entries()) if (scrolled[i]) list.scrollTop = scrolled[i];
  for (const summary of summaries()) {
    summary.parentElement.open = wasOpen.get(keyOf(summary)) ?? summary.parentElement.open;
  }
}

export function keepingPlace(change) {
  const main = document.querySelector("main");
  const focused = document.activeElement;
  const home = homeOf(focused);
  // The page is shorter until its charts are drawn, and the browser would scroll up meanwhile.
  main.style.minHeight = `${main.offsetHeight}px`;
  change();
  main.style.minHeight = "";
  if (home && !focused.isConnected) {
    const successor = successorOf(focused, home) ?? home.querySelector(".plot");
    successor?.focus({ preventScroll: true });
  }
}

// Pressing the mouse ends the typing in a field, which changes the view. If the page were built again at once, what
// was pressed would be gone before its click. So the function that this returns holds `render` back until the click,
// and then hands the click to the new control.
export function afterClicks(render) {
  let isPressed = false;
  let isWaiting = false;
  function renderUnlessPressed() {
    isWaiting = isPressed;
    if (!isPressed) render();
  }
  function press({ button, target }) {
    // The list of a <select> opens without a click.
    isPressed = button === 0 && !target.matches("select");
  }
  function release() {
    isPressed = false;
    setTimeout(() => isWaiting && renderUnlessPressed());
  }
  function handOver(event) {
    const control = event.target.closest("button, summary");
    if (!isWaiting || !control) return;
    const home = homeOf(control);
    renderUnlessPressed();
    if (control.isConnected) return;
    event.stopPropagation();
    successorOf(control, home)?.click();
  }
  addEventListener("mousedown", press, { capture: true });
  for (const type of ["pointerup", "mouseup", "dragend", "contextmenu"]) {
    addEventListener(type, release, { capture: true });
  }
  addEventListener("click", handOver, { capture: true });
  return renderUnlessPressed;
}
