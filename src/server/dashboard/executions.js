// The latest executions, and one of them with the timeline of its steps.

import { ask } from "./api.js";
import { span } from "./chart.js";
import { anyOf, fields, h, pill, select, table, tone } from "./dom.js";
import { count, duration, wallClock } from "./format.js";
import { restart } from "./orders.js";

const STATUSES = ["COMPLETED", "FAILED", "STOPPED", "STARTED", "ABANDONED"];

/** @param {Record<string, string>} filter @returns {Promise<{now: string, executions: Execution[]}>} */
const load = (filter) => ask(`executions?${new URLSearchParams(filter)}`);

/** @param {Record<string, string>} query @returns {string} */
const address = (query) => `#executions?${new URLSearchParams(query)}`;

/** @param {Overview} overview @param {URLSearchParams} query @returns {Promise<Child[]>} */
export async function executionsPage(overview, query) {
  const { id, ...filter } = Object.fromEntries(query);
  const [{ now, executions }, chosen] = await Promise.all([load(filter), id ? load({ id }) : null]);
  const onchange = (/** @type {Event} */ event) => (location.hash = address(fields(event)));
  const rows = executions.map((execution) => row(execution, now, address({ ...filter, id: `${execution.id}` })));
  return [
    h("div", {}, ...(chosen?.executions ?? []).map((execution) => details(execution, now, overview, address(filter)))),
    h("section.card", {},
      h("form.filters", { id: address(filter), onchange },
        h("h2", {}, "Executions"),
        select("Job", "job", anyOf(overview.jobs.map(({ job }) => job)), query.get("job")),
        select("Status", "status", anyOf(STATUSES), query.get("status")),
      ),
      table(["Id", "Job", "Parameters", "Status", "Started", "Took#", "Sent#", "Failed#", "Error"], rows, "There is no such execution."),
    ),
  ];
}

/** When it started and ended. One that is running ends `now`. @param {Run} run @param {string} now @returns {[number, number]} */
const times = (run, now) => [Date.parse(`${run.start_time ?? now}Z`), Date.parse(`${run.end_time ?? now}Z`)];

/** @param {Run} run @param {string} now @returns {string} */
const took = (run, now) => duration(times(run, now).reduce((start, end) => end - start));

/** @param {Execution} execution @returns {string} */
const parameters = (execution) => execution.parameters.map(({ name, value }) => `${name}=${value}`).join(" ");

/** @param {Execution} execution @param {string} now @param {string} href @returns {Element} */
function row(execution, now, href) {
  const dispatch = execution.steps.find((step) => step.name === "dispatch")?.counters;
  return h("tr", {},
    h("td", {}, h("a", { href, onclick: () => scrollTo(0, 0) }, `${execution.id}`)),
    h("td", {}, execution.job),
    h("td.text", {}, h("code", {}, parameters(execution))),
    h("td", {}, pill(execution.status)),
    h("td.muted", {}, wallClock(execution.start_time)),
    h("td.number", {}, took(execution, now)),
    h("td.number", {}, count(dispatch?.write)),
    h("td.number", {}, count(dispatch?.skip)),
    h("td.text.muted", {}, execution.exit_message.slice(0, 120)),
  );
}

/** @param {Execution} execution @param {string} now @param {Overview} overview @param {string} back @returns {Element} */
function details(execution, now, overview, back) {
  const { job, status } = execution;
  const [start, end] = times(execution, now);
  const steps = execution.steps.map((step) => {
    const [from, to] = times(step, now).map((time) => (time - start) / Math.max(1, end - start));
    const { read, write, skip, filter } = step.counters;
    return h("tr", {},
      h("td", {}, step.name),
      h("td", {}, pill(step.status)),
      h("td.timeline", {}, span(tone(step.status), from, to)),
      ...[took(step, now), ...[read, write, skip, filter].map(count)].map((text) => h("td.number", {}, text)),
    );
  });
  const notes = execution.steps.flatMap(({ name, context }) =>
    Object.entries(context).map(([key, value]) => `${name}.${key}: ${typeof value === "string" ? value : JSON.stringify(value)}`),
  );
  const canRestart = ["FAILED", "STOPPED"].includes(status) && overview.jobs.some((known) => known.job === job);
  return h("section.card", { id: "execution" },
    h("header", {},
      h("h2", {}, `Execution ${execution.id} of ${job}`),
      pill(status),
      h("div.buttons", {}, canRestart && restart(job), h("a.button", { href: back }, "Close")),
    ),
    h("p.muted", {},
      h("code", {}, parameters(execution)),
      ` Instance ${execution.instance_id}, started ${wallClock(execution.start_time)} on ${execution.context.node ?? "another program"}`,
    ),
    execution.exit_message && h(`p.notice.${tone(status)}`, {}, execution.exit_message),
    table(["Step", "Status", "Timeline", "Took#", "Read#", "Written#", "Skipped#", "Filtered#"], steps, "No step has started."),
    notes.length > 0 && h("pre", {}, notes.join("\n")),
  );
}
