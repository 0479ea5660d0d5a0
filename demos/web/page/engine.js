// The engine's worker and its device, which the suite and the training share.

import { element, find } from "./dom.js";
import { startWorker } from "./remote.js";

/** @param {{ description: string, software: boolean, reason?: string }} device */
function show({ description, software, reason }) {
  find("#device").replaceChildren(reason ? "Processor: " : "Adapter: ", element("b", {}, description));
  find("#notice").hidden = !reason && !software;
  find("#notice").textContent = reason
    ? `${reason} Everything runs on the CPU instead, so it says nothing about your GPU.`
    : "This adapter is software, so it says nothing about your GPU.";
}

export class Engine {
  /** @type {ReturnType<typeof startWorker> | undefined} */
  #worker;
  /** @type {Promise<void> | undefined} */
  #opened;
  /** @type {Set<(kernels: number) => void>} */
  #watchers = new Set();

  /** @param {{ form?: string, tiles?: string }} options */
  constructor(options) {
    this.options = options;
  }

  /** Starts a worker and opens its device, unless that has been done. */
  open() {
    this.#worker ??= startWorker((kernels) => this.#watchers.forEach((watcher) => watcher(kernels)));
    return (this.#opened ??= this.#worker.call("open", this.options.form, this.options.tiles).then(show));
  }

  /**
   * @param {string} method
   * @param {unknown[]} args
   * @returns {Promise<any>}
   */
  async call(method, ...args) {
    const [opened, worker] = [this.open(), this.#worker];
    await opened;
    return worker?.call(method, ...args);
  }

  /**
   * Compiles and tries the kernels, which may take a minute.
   * @param {(text: string) => void} say Hears how far that is.
   * @returns {Promise<Record<string, string>>} Each kernel's form.
   */
  admit(say) {
    const watcher = (/** @type {number} */ kernels) => say(`Compiling and trying the kernels: ${kernels} so far…`);
    say("Compiling and trying the kernels…");
    this.#watchers.add(watcher);
    return this.call("admit").finally(() => this.#watchers.delete(watcher));
  }

  /** Ends the worker, since nothing else interrupts a compiler. The next call starts another. */
  stop() {
    this.#worker?.end();
    this.#worker = this.#opened = undefined;
  }
}
