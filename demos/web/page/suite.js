// The conformance section: progress, the grid by op, failures and the report.

import { element, find } from "./dom.js";
import { Ended } from "./remote.js";

/** @typedef {{ op: string, digest: string | null, failure: string | null }} Outcome */
/** @typedef {{ count: HTMLElement, cells: HTMLElement, failed: number }} Op */

/** Laying the grid out after every case would take longer than most cases do. */
const REDRAW_MS = 400;

/** @param {Record<string, string>} forms Each kernel's form. */
function showForms(forms) {
  const kernelsIn = (/** @type {string} */ form) => Object.keys(forms).filter((kernel) => forms[kernel] === form);
  const rows = [...new Set(Object.values(forms))].flatMap((form) => [
    element("dt", {}, form),
    element("dd", {}, kernelsIn(form).join(" · ")),
  ]);
  find("#forms").replaceChildren(...rows);
  find("#forms-box").hidden = rows.length === 0;
}

/**
 * @param {Map<string, Op>} ops
 * @param {string} name
 * @param {Outcome} outcome
 */
function showOutcome(ops, name, { op, digest, failure }) {
  const row = ops.get(op) ?? { count: element("span", {}), cells: element("div", {}), failed: 0 };
  if (!ops.has(op)) {
    ops.set(op, row);
    const heading = element("p", {}, element("span", {}, op), row.count);
    find("#grid").append(element("div", { className: "op" }, heading, row.cells));
  }
  const title = `${name} ${digest?.slice(0, 16) ?? "is an error"}`;
  row.cells.append(element("i", { title, className: failure ? "bad" : "" }));
  if (failure) {
    row.failed += 1;
    find("#failures").append(element("li", {}, element("b", {}, name), failure));
  }
  const total = row.cells.childElementCount;
  row.count.textContent = row.failed ? `✗ ${row.failed} of ${total} fail` : `✓ ${total}`;
  row.count.className = row.failed ? "bad" : "good";
}

/**
 * @param {string} textContent
 * @param {string} className
 */
function say(textContent, className = "") {
  Object.assign(find("#verdict"), { textContent, className });
}

/** @param {object} report */
function offer(report) {
  const link = /** @type {HTMLAnchorElement} */ (find("#report"));
  URL.revokeObjectURL(link.href);
  link.href = URL.createObjectURL(new Blob([`${JSON.stringify(report, null, 2)}\n`], { type: "application/json" }));
  link.hidden = false;
}

/**
 * @param {import("./engine.js").Engine} engine
 * @param {string} only
 */
async function checkAll(engine, only) {
  /** @type {string[]} */
  const names = await engine.call("startSuite", only);
  if (names.length === 0) return say(`No case has “${only}” in its name.`);
  showForms(await engine.admit(say));

  say(`Checking ${names.length} cases…`);
  Object.assign(find("#progress"), { max: names.length, value: 0 });
  const ops = new Map();
  /** @type {Outcome[]} */
  const outcomes = [];
  let [shown, due] = [0, 0];
  while (outcomes.length < names.length) {
    outcomes.push(await engine.call("checkNext"));
    if (performance.now() < due && outcomes.length < names.length) continue;
    for (; shown < outcomes.length; shown++) showOutcome(ops, names[shown], outcomes[shown]);
    Object.assign(find("#progress"), { value: shown });
    due = performance.now() + REDRAW_MS;
  }
  const { form = null, tiles = null } = engine.options;
  const page = { browser: navigator.userAgent, filter: only, form, tiles };
  offer({ ...page, ...(await engine.call("report")) });
  const failed = find("#failures").childElementCount;
  if (failed) say(`${failed} of ${names.length} cases differ. In each, the reference's bits come first.`, "bad");
  else say(`All ${names.length} cases give the reference's bits.`, "good");
}

/**
 * @param {import("./engine.js").Engine} engine
 * @param {string} only What a case's name must contain.
 */
export async function runSuite(engine, only) {
  const progress = /** @type {HTMLProgressElement} */ (find("#progress"));
  const running = [find("#stop-suite"), progress];
  find("#stop-suite").onclick = () => engine.stop();
  find("#grid").replaceChildren();
  find("#failures").replaceChildren();
  find("#report").hidden = true;
  // Without a value the bar keeps moving, as suits a compiler whose end is not known.
  progress.removeAttribute("value");
  running.forEach((control) => (control.hidden = false));
  try {
    await checkAll(engine, only);
  } catch (error) {
    if (error instanceof Ended) {
      const { value, max } = progress;
      return say(value ? `Stopped after ${value} of ${max} cases.` : "Stopped before the first case.");
    }
    say("The suite did not finish.", "bad");
    throw error;
  } finally {
    running.forEach((control) => (control.hidden = true));
  }
}
