// The daemon's answers. The token lives as long as the tab, and is never a cookie.

export class Refusal extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {string} token */
export const signIn = (token) => sessionStorage.setItem("token", token);

/**
 * @template T
 * @param {string} path
 * @param {object} [body] Makes it a POST.
 * @returns {Promise<T>}
 */
export async function ask(path, body) {
  const token = sessionStorage.getItem("token")?.replace(/[^!-~]/g, "");
  const response = await fetch(`api/${path}`, {
    method: body ? "POST" : "GET",
    headers: { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) },
    body: body && JSON.stringify(body),
    signal: AbortSignal.timeout(30_000),
  });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response.json();
}

/** @param {unknown} error @returns {string} */
export const reason = (error) => (error instanceof Refusal ? error.message : `The daemon does not answer (${error}).`);
