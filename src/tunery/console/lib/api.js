// The API client. The browser sends the sign-in cookie, and this module adds the CSRF token.

let csrfToken = "";
// A request that got no clear answer keeps its idempotency key, so that a second click makes no second job.
const idempotencyKeys = new Map();

/** A failed request. `status` is 0 if the server did not answer, and `param` names the request's field at fault. */
export class ApiError extends Error {
  constructor(status, { message = `The server answered with status ${status}.`, param, code } = {}) {
    super(message);
    Object.assign(this, { status, param, code });
  }
}

/** A template tag for paths and links, which URL-encodes each value. */
export function route(parts, ...values) {
  return String.raw({ raw: parts }, ...values.map(encodeURIComponent));
}

export function withQuery(path, query = {}) {
  const params = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return params.length ? `${path}?${new URLSearchParams(params)}` : path;
}

/** Calls a route under /v1 and returns the response, or throws an ApiError. `key` is an API key, for signing in. */
export async function request(method, path, { body, query, signal, key, idempotencyKey } = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : { "Tunery-CSRF": csrfToken };
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const fingerprint = method === "POST" && body && path + identityOf(body);
  if (idempotencyKey) headers["Idempotency-Key"] = idempotencyKey;
  else if (fingerprint) {
    headers["Idempotency-Key"] =
      idempotencyKeys.get(fingerprint) ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
    idempotencyKeys.set(fingerprint, headers["Idempotency-Key"]);
  }
  const response = await fetch(withQuery(`/v1${path}`, query), { method, headers, body, signal }).catch((error) => {
    const doubt = method === "GET" ? "" : ", so this may or may not have been done";
    throw signal?.aborted ? error : new ApiError(0, { message: `The server did not answer${doubt}.` });
  });
  if (response.status < 500) idempotencyKeys.delete(fingerprint);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const apiError = new ApiError(response.status, error);
  if (response.status === 401 && csrfToken && !key) dispatchEvent(new CustomEvent("signedout", { detail: apiError }));
  throw apiError;
}

/** Returns text that is the same whenever a body is sent again. A file is known by its name, size and date. */
function identityOf(body) {
  if (!(body instanceof FormData)) return body;
  const identity = (value) => (value instanceof File ? [value.name, value.size, value.lastModified] : value);
  return JSON.stringify([...body].map(([name, value]) => [name, identity(value)]));
}

export async function get(path, query) {
  return (await request("GET", path, { query })).json();
}

export async function send(method, path, body) {
  return (await request(method, path, { body })).json();
}

/** A handler for `catch` that turns a 404 into null. */
export function unlessMissing(error) {
  return error.status === 404 ? null : Promise.reject(error);
}

/** Fetches a list page by page, up to `maxItems` items. Returns `{data, more}`. */
export async function getUpTo(maxItems, path, query = {}, pageSize = 100) {
  const data = [];
  for (let after = query.after; ;) {
    const page = await get(path, { ...query, after, limit: Math.min(pageSize, maxItems - data.length) });
    data.push(...page.data);
    if (!page.has_more || data.length >= maxItems) return { data, more: page.has_more };
    after = page.last_id;
  }
}

/** Signs in with an API key. With no key, resumes the sign-in that the cookie holds. */
export async function signIn(key) {
  csrfToken = "";
  const session = await (await request(key ? "POST" : "GET", "/sign_in", { key })).json();
  csrfToken = session.csrf_token;
  return session;
}

/** Signs out. A 403 means that another tab has signed in since, so this fetches the new CSRF token and retries. */
export async function signOut() {
  const end = () => request("DELETE", "/sign_in");
  try {
    await end().catch((error) => (error.status === 403 ? signIn().then(end) : Promise.reject(error)));
  } catch (error) {
    if (error.status !== 401) throw new Error(`You are still signed in. ${error.message}`);
  }
}
