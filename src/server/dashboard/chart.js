// The charts. Each is drawn in a unit box that CSS stretches, so its labels are HTML.

import { h } from "./dom.js";
import { count, duration, rate } from "./format.js";

/** The next round number. @param {number} value @returns {number} */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
}

/** @param {string} kind @param {number} width @param {Child[]} shapes @returns {Element} */
const box = (kind, width, ...shapes) => h(`svg.${kind}`, { viewBox: `0 0 ${width} 1`, preserveAspectRatio: "none" }, ...shapes);

/**
 * Stacked bars of the messages that ended, the oldest on the left.
 * @param {Throughput[]} points
 * @param {number} millis The time that each covers.
 * @returns {Element}
 */
export function throughput(points, millis) {
  const top = ceiling(Math.max(1, ...points.map(({ sent, failed }) => ((sent + failed) * 1000) / millis)));
  // One failure among thousands must still show.
  const height = (/** @type {number} */ messages) => messages && Math.max(0.012, (messages * 1000) / millis / top);
  const bars = points.map(({ sent, failed }, x) =>
    h("g.bar", {},
      h("title", {}, `${duration((points.length - x) * millis)} ago: ${count(sent)} sent, ${count(failed)} failed`),
      h("rect.column", { x, y: 0, width: 1, height: 1 }),
      h("rect.good", { x: x + 0.12, y: 1 - height(failed) - height(sent), width: 0.76, height: height(sent) }),
      h("rect.bad", { x: x + 0.12, y: 1 - height(failed), width: 0.76, height: height(failed) }),
    ),
  );
  const grid = [0, 0.5, 1].map((y) => h("line", { x1: 0, x2: points.length, y1: y, y2: y }));
  const span = points.length * millis;
  const ago = (/** @type {number} */ time) => (time > 3_600_000 ? `${time / 3_600_000} h` : `${time / 60_000} min`);
  return h("figure.chart", { role: "img", "aria-label": "Messages sent and failed, each second" },
    h("div.y-axis", {}, ...[top, top / 2, 0].map((value) => h("span", {}, `${rate(value)}/s`))),
    box("plot", points.length, ...grid, ...bars),
    h("div.x-axis", {}, ...[`${ago(span)} ago`, `${ago(span / 2)} ago`, "now"].map((text) => h("span", {}, text))),
  );
}

/** @param {number[]} values @returns {Element} */
export function sparkline(values) {
  const top = Math.max(1, ...values);
  const line = values.map((value, x) => `${x ? "L" : "M"}${x} ${0.95 - (0.9 * value) / top}`).join("");
  return box("spark", Math.max(1, values.length - 1), h("path", { d: line }));
}

/** One step's part of its execution. @param {string} tone @param {number} from @param {number} to @returns {Element} */
export function span(tone, from, to) {
  const width = Math.max(0.006, to - from);
  return box("span", 1, h(`rect.${tone}`, { x: Math.min(from, 1 - width), y: 0, width, height: 1 }));
}
