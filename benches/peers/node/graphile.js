// graphile-worker, with one job for each row.
import { EventEmitter, once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { Logger, run, runMigrations } from "graphile-worker";
import { concurrency, database, fail, post, serve } from "./peer.js";

const ENQUEUE = `WITH moved AS (DELETE FROM send_request RETURNING *)
  SELECT count(*)::int AS jobs FROM graphile_worker.add_jobs(ARRAY(
    SELECT ('send', row_to_json(moved), NULL, NULL, NULL, NULL, NULL, NULL)::graphile_worker.job_spec
    FROM moved ORDER BY id))`;

/** @type {GraphileConfig.WorkerOptions} */
const BATCHED = { localQueue: { size: 2000 }, completeJobBatchDelay: 25, failJobBatchDelay: 25 };

const shared = {
  pgPool: database,
  logger: new Logger(() => (level, message) => {
    if (level === "error") console.error(message);
  }),
};

/** @type {import("graphile-worker").Task} */
async function send(payload, { job }) {
  const { sent, response } = await post(job.id, JSON.stringify(payload));
  if (!sent) throw new Error(`the gateway refused job ${job.id}: ${response}`);
}

/**
 * @param {GraphileConfig.WorkerOptions} tuning
 * @param {EventEmitter} events
 */
function start(tuning, events) {
  // A retry's back-off would spoil the measurement.
  events.on("job:error", ({ error }) => fail(error));
  return run({
    ...shared,
    events,
    taskList: { send },
    parsedCronItems: [],
    noHandleSignals: true,
    preset: { worker: { concurrentJobs: concurrency, ...tuning } },
  });
}

let jobs = 0;

await runMigrations(shared);
await serve({
  async load() {
    await database.query("TRUNCATE graphile_worker._private_jobs");
    jobs = (await database.query(ENQUEUE)).rows[0].jobs;
    // Leaves no vacuum or checkpoint to fall into the timed run.
    await database.query("VACUUM ANALYZE");
    await database.query("CHECKPOINT");
    console.log("loaded");
  },
  async run() {
    const events = new EventEmitter();
    const worked = new Promise((resolve) => {
      if (jobs === 0) resolve(undefined);
      events.on("job:success", () => --jobs === 0 && resolve(undefined));
    });
    const runner = await start(BATCHED, events);
    await worked;
    // No event says that a batch of completions is committed.
    while ((await database.query("SELECT min(id) FROM graphile_worker._private_jobs")).rows[0].min) await sleep(5);
    console.log("done");
    await runner.stop();
  },
  async listen() {
    const events = new EventEmitter();
    await Promise.all([once(events, "pool:listen:success"), start({}, events)]);
    console.log("listening");
  },
});
