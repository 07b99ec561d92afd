// Building the page. Text only ever becomes a text node, so nothing from a row can be markup.

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "line", "title"]);

/**
 * @param {string} selector A tag and its classes, as in `span.pill.bad`.
 * @param {Record<string, string | number | boolean | ((event: Event) => unknown)>} attributes
 * @param {Child[]} children
 * @returns {Element}
 */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  classes.filter(Boolean).forEach((name) => element.classList.add(name));
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value !== false) element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...children.flatMap((child) => child || []));
  return element;
}

/**
 * A view of `node` that has only the DOM's own properties. On a form, a control named `id` or `append` hides the
 * property of that name. The DOM does not take the view as an argument.
 * @template {Node} T
 * @param {T} node
 * @returns {T}
 */
function unshadowed(node) {
  const prototype = Object.getPrototypeOf(node);
  return new Proxy(node, {
    get(_, name) {
      const value = Reflect.get(prototype, name, node);
      const isMethod = typeof value === "function" && !String(name).startsWith("on");
      return isMethod ? value.bind(node) : value;
    },
    set: (_, name, value) => Reflect.set(prototype, name, value, node),
  });
}

/**
 * Makes `oldElement` look like `wantedElement` by changing only what differs, which keeps focus, selection and typing.
 * @param {Element} oldElement
 * @param {Element} wantedElement
 */
export function patch(oldElement, wantedElement) {
  const [old, wanted] = [unshadowed(oldElement), unshadowed(wantedElement)];
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  for (const handler of ["onclick", "onchange", "onsubmit"]) Reflect.set(old, handler, Reflect.get(wanted, handler));
  const [olds, wanteds] = [[...old.childNodes], [...wanted.childNodes]];
  olds.slice(wanteds.length).forEach((node) => old.removeChild(node));
  wanteds.forEach((node, place) => {
    const twin = olds[place];
    if (!twin) old.append(node);
    else if (identity(twin) !== identity(node)) old.replaceChild(node, twin);
    else if (twin instanceof Element && node instanceof Element) patch(twin, node);
    else if (twin.nodeValue !== node.nodeValue) twin.nodeValue = node.nodeValue;
  });
}

/** A node is patched only into one of the same tag and id. @param {Node} node @returns {string} */
function identity(node) {
  const view = unshadowed(node);
  return view instanceof Element ? `${view.nodeName}#${view.id}` : view.nodeName;
}

/** @param {string} id @returns {HTMLElement} */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

const TONES = {
  good: ["completed", "sent", "delivered", "ok", "running", "master"],
  bad: ["failed", "rejected", "undelivered", "failing", "trouble"],
  warn: ["stopped", "stopping", "unknown", "expired", "slowed", "paused", "urgent only"],
  busy: ["started", "starting", "queued", "waiting"],
};

/** @param {string} state @returns {string} */
export const tone = (state) =>
  Object.entries(TONES).find(([, states]) => states.includes(state.toLowerCase()))?.[0] ?? "";

/** @param {string} state @returns {Element} */
export const pill = (state) => h(`span.pill.${tone(state)}`, {}, state.toLowerCase());

/**
 * @param {string[]} headings One that ends in `#` is over numbers.
 * @param {Element[]} rows
 * @param {string} empty What it says with no rows.
 * @returns {Element}
 */
export function table(headings, rows, empty) {
  if (rows.length === 0) return h("p.empty", {}, empty);
  const cells = headings.map((text) => h(text.endsWith("#") ? "th.number" : "th", {}, text.replace("#", "")));
  return h("div.scroll", {}, h("table", {}, h("thead", {}, h("tr", {}, ...cells)), h("tbody", {}, ...rows)));
}

/**
 * @param {string} label
 * @param {string} name
 * @param {[string, string][]} options Each a value and its text.
 * @param {string | null} chosen
 * @returns {Element}
 */
export function select(label, name, options, chosen) {
  const option = (/** @type {[string, string]} */ [value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("label", {}, label, h("select", { name }, ...options.map(option)));
}

/** @param {string[]} values @returns {[string, string][]} */
export const anyOf = (values) => [["", "any"], ...values.map((value) => /** @type {[string, string]} */ ([value, value]))];

/** The fields that are filled in, of the form that `event` came to. @param {Event} event @returns {Record<string, string>} */
export function fields(event) {
  const entries = [...new FormData(/** @type {HTMLFormElement} */ (event.currentTarget))];
  return Object.fromEntries(entries.map(([name, value]) => [name, String(value).trim()]).filter(([, value]) => value));
}

/** Has the page drawn anew, now. */
export const refresh = () => dispatchEvent(new Event("refresh"));
