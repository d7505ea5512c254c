// The top of the page: is anything wrong, where, and since when?

import { allSteps, contents, currentRuns, failedFirst, runs } from "report/data.js";
import { faint, h, table, toggle, withCode } from "report/dom.js";
import { findingCharts } from "report/finding-chart.js";
import { incidentOf } from "report/incident.js";
import { count } from "report/numbers.js";
import { chosenNumber, go } from "report/view.js";

const SIGNS = { bad: "✕", good: "✓", unknown: "?" };
const findings = runs.flatMap((run) => run.findings.map((finding) => ({ run, finding })));

export const chosenFinding = () => findings[chosenNumber("finding")] ?? findings[0];

const headline = (tone, text) =>
  h("h2", { class: `headline ${tone}` }, h("span", { "aria-hidden": "true" }, `${SIGNS[tone]} `), text);

function checksOf({ ran, idle }) {
  const listed = (label, names) => names.length > 0 && faint(`${label}: ${names.join(", ")}.`);
  return (
    ran.length + idle.length > 0 &&
    h("details", null, h("summary", null, "Which checks ran"), listed("Ran", ran), listed("Had nothing to read", idle))
  );
}

function ofOneRun({ verdict }) {
  return [headline(verdict.tone, verdict.headline), verdict.details.map((detail) => h("p", null, withCode(detail)))];
}

function ofSeveralRuns() {
  const [bad, unknown] = ["bad", "unknown"].map(
    (tone) => currentRuns.filter((run) => run.verdict.tone === tone).length,
  );
  const tone = bad ? "bad" : unknown ? "unknown" : "good";
  const text = {
    bad: `Findings in ${bad} of`,
    unknown: `No findings, but no clear verdict for ${unknown} of`,
    good: "No findings in",
  }[tone];
  const rows = failedFirst(currentRuns).map(({ name, description, verdict }) => [
    name,
    [
      h("span", { class: `mark ${verdict.tone}`, "aria-hidden": "true" }, `${SIGNS[verdict.tone]} `),
      withCode([`${verdict.headline}.`, ...verdict.details].join(" ")),
    ],
    description,
  ]);
  return [headline(tone, `${text} ${count(currentRuns.length, "run")}`), table(["run", "verdict", "model"], rows)];
}

function ofAttempt({ name, steps: [first, last], trouble, command, hasPath }) {
  const steps = first === last ? `step ${first}` : `steps ${first} to ${last}`;
  return h(
    "p",
    { class: `note abandoned${trouble ? " bad" : ""}` },
    h("strong", null, `A resume abandoned ${steps} of attempt ${name}`, trouble ? `, with ${trouble}. ` : ". "),
    "To open that attempt whole: ",
    h("code", { class: "command" }, command),
    !hasPath && ", where RUN is the run's folder",
  );
}

// Every preemption abandons a few steps, so those in which nothing went wrong fold away when they are many.
function abandonedAttempts() {
  const failed = contents.abandoned.filter((attempt) => attempt.trouble);
  const others = contents.abandoned.filter((attempt) => !attempt.trouble);
  const summary = h("summary", null, `${count(others.length, "abandoned attempt")} without findings`);
  return [
    failed.map(ofAttempt),
    others.length > 1 ? h("details", null, summary, others.map(ofAttempt)) : others.map(ofAttempt),
  ];
}

// Python has rendered it from the package's own page, with any HTML in that escaped.
function explanationOf(name) {
  if (!Object.hasOwn(contents.explanations, name)) return null;
  const page = h("div");
  page.innerHTML = contents.explanations[name];
  const summary = h("summary", null, `What ${name} means, and how to mend it`);
  const command = h("code", { class: "command" }, `lit-layerstats explain ${name}`);
  page.append(faint("To read this in a terminal: ", command));
  return h("details", { class: "explanation" }, summary, page);
}

function labelOf({ run, finding }) {
  const label = `${finding.title}, step ${finding.step}`;
  if (runs.length === 1) return label;
  return run.isAbandoned ? `${label}, of the abandoned ${run.name}` : `${label}, of ${run.name}`;
}

function findingShown() {
  const { run, finding } = chosenFinding();
  const chips = findings.map((each, i) =>
    toggle(`finding ${i}`, labelOf(each), each.finding === finding, () => go({ finding: i })),
  );
  return h(
    "div",
    { class: "finding" },
    (findings.length > 1 || runs.length > 1) && h("div", { class: "row chips" }, chips),
    h("p", null, withCode(finding.message)),
    finding.advice && h("p", null, h("b", null, "What to do: "), withCode(finding.advice)),
    finding.tensor && !finding.path && faint("In the model: ", h("code", null, finding.tensor)),
    incidentOf(finding),
    allSteps && findingCharts(run, finding),
    explanationOf(finding.name),
  );
}

export function verdictSection() {
  return [
    runs.length > 0 && (currentRuns.length > 1 ? ofSeveralRuns() : ofOneRun(runs[0])),
    abandonedAttempts(),
    contents.notes.map((note) => h("p", { class: "note" }, withCode(note))),
    findings.length > 0 && findingShown(),
    currentRuns.length === 1 && checksOf(runs[0].verdict),
  ];
}
