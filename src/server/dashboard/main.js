// Picks the page that the address names, and keeps it up to date.

import { Refusal, ask, reason, signIn } from "./api.js";
import { byId, h, patch, refresh } from "./dom.js";
import { executionsPage } from "./executions.js";
import { messagesPage } from "./messages.js";
import { SPANS, overviewPage } from "./overview.js";

const INTERVAL_MS = 2000;
/** @type {[string, Page][]} */
const NAMED_PAGES = [["overview", overviewPage], ["executions", executionsPage], ["messages", messagesPage]];
const PAGES = new Map(NAMED_PAGES);

/** An answer to an earlier turn is dropped. */
let turn = 0;

async function draw() {
  const mine = ++turn;
  const [wanted, search] = location.hash.slice(1).split("?");
  const [name, query] = [PAGES.has(wanted) ? wanted : "overview", new URLSearchParams(search)];
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#${name}` ? "page" : null;
  }
  try {
    const minutes = query.get("minutes") ?? "";
    /** @type {Overview} */
    const overview = await ask(`overview?minutes=${SPANS.has(minutes) ? minutes : 15}`);
    const content = (await PAGES.get(name)?.(overview, query)) ?? [];
    if (mine !== turn) return;
    patch(byId("page"), h("main", { id: "page" }, h("div", { id: `${name}-page` }, ...content)));
    showConnection(null);
  } catch (error) {
    if (mine === turn) showConnection(error);
  }
  setTimeout(() => mine === turn && !document.hidden && draw(), INTERVAL_MS);
}

/** What is on the page stays during an outage, but must not pass for live. @param {unknown} error */
function showConnection(error) {
  const needsToken = error instanceof Refusal && error.status === 401;
  const wrongToken = needsToken && sessionStorage.getItem("token") !== null;
  byId("login").hidden = !needsToken;
  Object.assign(byId("outage"), {
    hidden: !error || (needsToken && !wrongToken),
    textContent: wrongToken ? "That is not the token." : error ? reason(error) : "",
  });
  Object.assign(byId("live"), { textContent: error ? "not live" : "live", className: `pill ${error ? "bad" : "good"}` });
  byId("page").classList.toggle("stale", Boolean(error));
}

byId("login").onsubmit = (event) => {
  event.preventDefault();
  signIn(/** @type {HTMLInputElement} */ (byId("token")).value);
  refresh();
};
for (const event of ["hashchange", "refresh", "visibilitychange"]) addEventListener(event, draw);
draw();
