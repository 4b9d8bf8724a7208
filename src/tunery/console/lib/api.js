// The API client. The browser sends the sign-in cookie, and this module adds the CSRF token.

let csrfToken = "";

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
  const fingerprint = method === "POST" && body && fingerprintOf(path, body);
  if (fingerprint) headers["Idempotency-Key"] = idempotencyKey ?? keptKey(fingerprint);
  const response = await fetch(withQuery(`/v1${path}`, query), { method, headers, body, signal }).catch((error) => {
    const doubt = method === "GET" ? "" : ", so this may or may not have been done";
    throw signal?.aborted ? error : new ApiError(0, { message: `The server did not answer${doubt}.` });
  });
  if (response.status < 500) sessionStorage.removeItem(fingerprint);
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const apiError = new ApiError(response.status, error);
  if (response.status === 401 && csrfToken && !key) dispatchEvent(new CustomEvent("signedout", { detail: apiError }));
  throw apiError;
}

export function newIdempotencyKey() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

/** Returns a request's idempotency key. It is kept until a clear answer comes, so a retry makes no second object. */
function keptKey(fingerprint) {
  const key = sessionStorage.getItem(fingerprint) ?? newIdempotencyKey();
  try {
    sessionStorage.setItem(fingerprint, key);
  } catch {
    // Storage that is full of drafts must not stop them from being sent.
  }
  return key;
}

/** Returns a short name that is the same whenever a request is sent again. A file is known by name, size and date. */
function fingerprintOf(path, body) {
  const identity = (_, value) => (value instanceof File ? [value.name, value.size, value.lastModified] : value);
  const text = body instanceof FormData ? JSON.stringify([...body], identity) : body;
  // The body may be large or hold a secret, so only its hash is stored. `crypto.subtle` would need HTTPS.
  return `request ${path} ${[...text].reduce((hash, letter) => (Math.imul(hash, 31) + letter.codePointAt(0)) | 0, 0)}`;
}

export async function get(path, query) {
  return (await request("GET", path, { query })).json();
}

export async function send(method, path, body) {
  return (await request(method, path, { body })).json();
}

/** Returns whether a request that failed with this error may have been carried out all the same. */
export function mayHaveBeenDone(error) {
  return error.status === 0 || error.status >= 500;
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
