// The poller that one would write by hand.
import { concurrency, database, post, serve } from "./peer.js";

/** @typedef {{id: string, payload: string, status?: string, response?: string}} Row */
/** @typedef {{rows: Row[], unanswered: number}} Page */

const PAGE_SIZE = 2000;
const BEFORE_ANY_ID = "-9223372036854775808";

const READ = `SELECT id, row_to_json(r)::text AS payload FROM send_request r
  WHERE id > $1 ORDER BY id LIMIT ${PAGE_SIZE}`;
const SETTLE = `WITH deleted AS (DELETE FROM send_request WHERE id = ANY($1::bigint[]))
  INSERT INTO result (source_key, status, response, payload)
  SELECT * FROM unnest($1::bigint[], $2::text[], $3::text[], $4::text[])`;

/**
 * @param {string} after
 * @returns {Promise<Row[]>}
 */
async function read(after) {
  return (await database.query(READ, [after])).rows;
}

/** @param {Row[]} rows */
function settle(rows) {
  const columns = /** @type {const} */ (["id", "status", "response", "payload"]);
  return database.query(SETTLE, columns.map((column) => rows.map((row) => row[column])));
}

/**
 * Reads a page ahead, so that no sender waits at the edge of one.
 * @returns {AsyncGenerator<[Row, Page]>}
 */
async function* pending() {
  let rows = await read(BEFORE_ANY_ID);
  while (rows.length > 0) {
    const next = read(rows[rows.length - 1].id);
    const page = { rows, unanswered: rows.length };
    for (const row of rows) yield [row, page];
    rows = await next;
  }
}

async function drain() {
  const source = pending();
  /** @type {Promise<unknown>[]} */
  const settling = [];
  const sender = async () => {
    for await (const [row, page] of source) {
      const { sent, response } = await post(row.id, row.payload);
      row.status = sent ? "SENT" : "FAILED";
      row.response = response;
      if (--page.unanswered === 0) settling.push(settle(page.rows));
    }
  };
  await Promise.all(Array.from({ length: concurrency }, sender));
  await Promise.all(settling);
}

await serve({
  async load() {
    console.log("loaded");
  },
  async run() {
    await drain();
    console.log("done");
  },
});
