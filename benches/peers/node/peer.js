// What both Node.js peers share: settings, connections and the line protocol.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import pg from "pg";
import { Pool } from "undici";

/** @param {string} name */
function setting(name) {
  const value = process.env[name];
  if (!value) throw new Error(`${name} is not set`);
  return value;
}

/**
 * @param {unknown} error
 * @returns {never}
 */
export function fail(error) {
  console.error(error);
  process.exit(1);
}

export const concurrency = Number(setting("CONCURRENCY"));

// Both pools keep idle connections, so that a timed run starts with those of the warm-up.
export const database = new pg.Pool({ connectionString: setting("DATABASE_URL"), idleTimeoutMillis: 0 });
database.on("error", fail).on("connect", (client) => client.on("error", fail));

const url = new URL(setting("GATEWAY_URL"));
const path = url.pathname + url.search;
const gateway = new Pool(url.origin, {
  connections: concurrency,
  keepAliveTimeout: 600_000,
  connect: process.env.CA_FILE ? { ca: readFileSync(process.env.CA_FILE) } : {},
});

/**
 * Uses `dispatch`, undici's fastest interface, which makes no stream for the reply.
 * @param {string} key
 * @param {string} body
 * @returns {Promise<{sent: boolean, response: string}>}
 */
export function post(key, body) {
  return new Promise((resolve, reject) => {
    /** @type {Buffer[]} */
    const chunks = [];
    let sent = false;
    gateway.dispatch(
      { method: "POST", path, headers: ["content-type", "application/json", "idempotency-key", key], body },
      {
        onRequestStart() {},
        onResponseStart: (_, status) => void (sent = status >= 200 && status < 300),
        onResponseData: (_, chunk) => void chunks.push(chunk),
        onResponseEnd: () => resolve({ sent, response: Buffer.concat(chunks).toString() }),
        onResponseError: (_, error) => reject(error),
      },
    );
  });
}

/** @param {Record<string, () => Promise<void>>} commands Each prints its own reply. */
export async function serve(commands) {
  console.log("ready");
  for await (const line of createInterface({ input: process.stdin })) {
    if (!Object.hasOwn(commands, line)) fail(`unknown command: ${line}`);
    await commands[line]();
  }
  process.exit(0);
}
