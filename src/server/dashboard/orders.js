// What the buttons do.

import { ask, reason } from "./api.js";
import { byId, h, refresh } from "./dom.js";
import { count } from "./format.js";

/** @type {number | undefined} */
let toastTimer;

/** @param {string} text */
function toast(text) {
  Object.assign(byId("toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").hidden = true), 6000);
}

/** @param {string} question @param {string} verb @returns {Promise<boolean>} */
function confirmed(question, verb) {
  const dialog = /** @type {HTMLDialogElement} */ (byId("question"));
  byId("question-text").textContent = question;
  byId("question-yes").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

/**
 * @param {string} label
 * @param {() => Promise<string | false>} work Gives what to tell the operator.
 * @returns {Element}
 */
function button(label, work) {
  /** @param {Event} event */
  async function onclick(event) {
    // A double click on Pause must not land on the Resume that takes its place.
    if (event instanceof MouseEvent && event.detail > 1) return;
    const outcome = await work().catch(reason);
    if (outcome) toast(outcome);
    refresh();
  }
  return h("button", { type: "button", onclick }, label);
}

/** @param {string} job @param {object} order @param {string} done @returns {Promise<string>} */
const send = (job, order, done) => ask("orders", { job, ...order }).then(() => done);

/** @param {string} job @param {boolean} exceptUrgent @returns {Element} */
export const pause = (job, exceptUrgent) =>
  button(exceptUrgent ? "Pause all but urgent" : "Pause", () =>
    send(job, { action: "pause", except_urgent: exceptUrgent }, `${job} is paused.`),
  );

/** @param {string} job @returns {Element} */
export const resume = (job) => button("Resume", () => send(job, { action: "resume" }, `${job} is resumed.`));

/** @param {string} job @returns {Element} */
export const restart = (job) =>
  button("Restart", async () =>
    (await confirmed(`Restart every failed or stopped instance of ${job} now?`, "Restart")) &&
    send(job, { action: "restart" }, `${job} is restarting.`),
  );

/**
 * @param {string} label
 * @param {{job: string, status: string, id?: string, since_hours?: number}} wanted
 * @returns {Element}
 */
export const replay = (label, wanted) =>
  button(label, async () => {
    /** @type {Replayable} */
    const found = await ask("replayable", wanted);
    const skipped = Object.entries(found.skipped).map(([why, many]) => ` ${count(many)} left out: ${why}.`).join("");
    if (found.count === 0) return `Nothing to replay.${skipped}`;
    const caution = found.in_doubt ? " They may have arrived already." : "";
    const which = wanted.id ? `message ${wanted.id}` : "message(s)";
    const question = `Send ${count(found.count)} ${wanted.status} ${which} of ${wanted.job} again?${caution}${skipped}`;
    return (await confirmed(question, "Replay")) && send(wanted.job, found.order, `Replaying ${count(found.count)}.`);
  });
