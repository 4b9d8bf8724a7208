// Pauses, resumes and cancels a job. A lost reply is no failure if the job shows that the change was made.

import { mayHaveBeenDone, send } from "../lib/api.js";

export function pauseJob(progress) {
  return change(progress, "pause", null, (now) => now.paused_for && now.paused_for !== "idle");
}

export function cancelJob(progress) {
  return change(progress, "cancel", null, (now) => now.status === "cancelled");
}

/**
 * Ends the pause that `job` describes, and no later one. `fields` may have revised graders, and then `isDone` must say
 * whether the job has taken them.
 */
export function resumeJob(progress, job, fields, isDone = (now) => now.status !== "paused" || now.step !== job.step) {
  const expected = { expected_step: job.step, expected_grader_version: job.grader_version };
  return change(progress, "resume", { ...expected, ...fields }, isDone);
}

/** Asks for a change, and shows the job as it then is. */
async function change(progress, verb, body, isDone) {
  const error = await send("POST", `${progress.path}/${verb}`, body).then(
    () => null,
    (failure) => failure,
  );
  await progress.refresh().catch(() => {}); // polling reports an outage
  if (error && !(mayHaveBeenDone(error) && isDone(progress.job))) throw error;
}
