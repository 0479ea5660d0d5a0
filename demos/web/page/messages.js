// Makes the engine's messages fit to read.

/**
 * wgpu quotes a browser's error as `JsValue(Name: message, and then its stack)`. This keeps the message.
 * @param {string} text
 * @returns {string}
 */
export function plain(text) {
  return text.replace(/JsValue\((?:\w*Error: )?(.*)(?:\n[^]*)?\)/, "$1");
}
