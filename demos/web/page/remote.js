// Calls into a worker, so that the page's own thread never computes.

import { plain } from "./messages.js";

/** @typedef {(method: string, ...args: unknown[]) => Promise<any>} Remote */

/** What a call meets if its worker was ended on purpose. */
export class Ended extends Error {}

/**
 * @param {(kernels: number) => void} onCompile Hears how many kernels the worker has compiled.
 * @returns {{ call: Remote, end: () => void }}
 */
export function startWorker(onCompile = () => {}) {
  const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
  /**
   * The worker answers in the order in which it was asked.
   * @type {{ resolve: (value: unknown) => void, reject: (error: Error) => void }[]}
   */
  const waiting = [];
  /** @type {Error | undefined} */
  let cause;
  const end = (/** @type {Error} */ error) => {
    cause = error;
    worker.onmessage = null;
    worker.terminate();
    waiting.splice(0).forEach((caller) => caller.reject(error));
  };

  worker.onmessage = ({ data }) => {
    if ("compiled" in data) onCompile(data.compiled);
    else if ("error" in data) waiting.shift()?.reject(new Error(data.error));
    else waiting.shift()?.resolve(data.value);
  };
  worker.onerror = (event) => end(new Error(`the engine has stopped (${plain(event.message ?? "it did not load")})`));
  return {
    call: (method, ...args) =>
      new Promise((resolve, reject) => {
        if (cause) return reject(cause);
        waiting.push({ resolve, reject });
        worker.postMessage({ method, args });
      }),
    end: () => end(new Ended()),
  };
}
