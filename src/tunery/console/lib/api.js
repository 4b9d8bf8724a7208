// Calls the server, with the cookie and its CSRF token.

let csrfToken = "";
// A request that got no clear answer keeps its idempotency key, so that a second click makes no second job.
const unanswered = new Map();

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A template tag for paths and links, in which each value stays one part. */
export function route(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

export function withQuery(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export async function request(method, path, { body, query, signal, key } = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : { "Tunery-CSRF": csrfToken };
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const same = method === "POST" && typeof body === "string" && path + body;
  if (same) {
    headers["Idempotency-Key"] = unanswered.get(same) ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
    unanswered.set(same, headers["Idempotency-Key"]);
  }
  const reply = await fetch(withQuery(`/v1${path}`, query), { method, headers, body, signal }).catch((error) => {
    throw signal?.aborted ? error : new Refusal("The server did not answer.", 0);
  });
  if (reply.status < 500) unanswered.delete(same);
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  const refusal = new Refusal(error?.message ?? `The server answered with status ${reply.status}.`, reply.status);
  if (reply.status === 401 && csrfToken && !key) dispatchEvent(new CustomEvent("signedout", { detail: refusal }));
  throw refusal;
}

export async function get(path, query) {
  return (await request("GET", path, { query })).json();
}

export async function send(method, path, body) {
  return (await request(method, path, { body })).json();
}

/** Follows a list's pages until it has `most` items. */
export async function getUpTo(most, path, query = {}, pageSize = 100) {
  const data = [];
  for (let after = query.after; ;) {
    const page = await get(path, { ...query, after, limit: Math.min(pageSize, most - data.length) });
    data.push(...page.data);
    if (!page.has_more || data.length >= most) return { data, more: page.has_more };
    after = page.last_id;
  }
}

/** With a key this signs in, and without one it picks up the cookie's sign-in. */
export async function signIn(key) {
  csrfToken = "";
  const found = await (await request(key ? "POST" : "GET", "/sign_in", { key })).json();
  csrfToken = found.csrf_token;
  return found;
}

/** Another tab may have signed in since, and then this one needs that sign-in's token. */
export async function signOut() {
  const end = () => request("DELETE", "/sign_in");
  try {
    await end().catch((error) => (error.status === 403 ? signIn().then(end) : Promise.reject(error)));
  } catch (error) {
    if (error.status !== 401) throw new Error(`You are still signed in. ${error.message}`);
  }
}

/** Repeats `refresh` until the page is left. It rests while the tab is hidden, and rides out an outage. */
export async function keepFresh(signal, refresh, seconds = 2) {
  const outage = document.querySelector("#outage");
  for (;;) {
    await new Promise((resume) => setTimeout(resume, seconds * 1000));
    if (signal.aborted) return;
    try {
      if (!document.hidden) await refresh();
      outage.textContent = "";
    } catch (error) {
      if (!signal.aborted) outage.textContent = `${error.message} This page may be out of date, and will try again.`;
    }
  }
}
