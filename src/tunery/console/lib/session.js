// Who is signed in, and what their key may do.

const SCOPES = ["read", "train", "full"]; // each may do all that those before it may

/** `signedIn` is the reply to the latest sign-in, or null. Its `tenant` is null for the operator. */
export const session = { signedIn: null };

/** Returns whether the user's key has at least this scope. It only decides what is offered: the server enforces it. */
export function may(scope) {
  return SCOPES.indexOf(session.signedIn.scope) >= SCOPES.indexOf(scope);
}

/** Returns whether the user's key may pause, resume or cancel a job. Only a full key may touch a schedule's. */
export function mayChangeJob(job) {
  return may(job.created_by?.via === "schedule" ? "full" : "train");
}
