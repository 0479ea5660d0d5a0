// Opens the device, and wires the three sections to the engine.

import { find, onPress, showError } from "./dom.js";
import { Engine } from "./engine.js";
import { startExplorer } from "./explorer.js";
import { startWorker } from "./remote.js";
import { runSuite } from "./suite.js";
import { runTraining } from "./training.js";

/**
 * An option from the address, which its field then shows.
 * @param {string} name
 * @returns {string | undefined}
 */
function option(name) {
  const value = new URLSearchParams(location.search).get(name)?.trim().toLowerCase();
  if (!value) return undefined;
  /** @type {HTMLInputElement} */ (find(`[name=${name}]`)).value = value;
  find("#options").toggleAttribute("open", true);
  return value;
}

async function start() {
  // A worker of its own, so that typing never waits for a kernel.
  startExplorer(startWorker().call);
  const [engine, only] = [new Engine({ form: option("form"), tiles: option("tiles") }), option("only") ?? ""];
  find("#device").textContent = "Loading the engine…";
  await engine.open().catch((error) => {
    find("#device").textContent = "No device is open.";
    throw error;
  });
  onPress("#run-suite", () => runSuite(engine, only));
  onPress("#run-training", () => runTraining(engine));
}

start().catch((error) => showError(error, find("#device")));
