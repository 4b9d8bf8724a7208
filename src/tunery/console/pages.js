// The console's pages, by the path in the URL's hash, and the key that each needs.
//
// A page is an async function of `{id, query, signal}` that returns its elements. `signal` aborts when the user leaves.

import { may, session } from "./lib/session.js";
import { heading, note } from "./components/widgets.js";
import { keys } from "./accounts/keys.js";
import { storage } from "./accounts/storage.js";
import { usage } from "./accounts/usage.js";
import { evaluation } from "./evaluations/evaluation.js";
import { evaluations } from "./evaluations/evaluations.js";
import { file } from "./files/file.js";
import { files } from "./files/files.js";
import { endpoints } from "./graders/endpoints.js";
import { graders } from "./graders/graders.js";
import { savedGrader } from "./graders/saved_grader.js";
import { job } from "./jobs/job.js";
import { jobs, queue } from "./jobs/jobs.js";
import { newJob } from "./new_job/new_job.js";
import { ledger } from "./operator/ledger.js";
import { pools } from "./operator/pools.js";
import { tenants } from "./operator/tenants.js";
import { marks } from "./review/marks.js";
import { review } from "./review/review.js";
import { aliases } from "./serving/aliases.js";
import { deployments } from "./serving/deployments.js";
import { models } from "./serving/models.js";
import { playground } from "./serving/playground.js";

const TENANT_PAGES = {
  jobs,
  files,
  graders,
  endpoints,
  playground,
  models,
  aliases,
  deployments,
  evaluations,
  keys,
  storage,
  usage,
};
const OPERATOR_PAGES = { tenants, queue, pools, ledger };
const DETAIL_PAGES = {
  "jobs/new": newJob,
  "jobs/*": job,
  "jobs/*/review": review,
  "jobs/*/marks": marks,
  "evaluations/*": evaluation,
  "files/*": file,
  "graders/*": savedGrader,
};
// The scope that a page needs, for the pages that a read key cannot use.
const SCOPES = new Map([
  [keys, "full"],
  [newJob, "train"],
  [playground, "train"],
]);

const isOperator = () => session.signedIn.tenant === null;
const mayOpen = (page) => may(SCOPES.get(page) ?? "read");

/** Returns the paths of the pages that the navigation bar offers. The first is the home page. */
export function sections() {
  const pages = isOperator() ? OPERATOR_PAGES : TENANT_PAGES;
  return Object.keys(pages).filter((path) => mayOpen(pages[path]));
}

/** Returns the page at a path, or one that says why it cannot be shown. */
export function pageAt(path) {
  const pages = new Map(Object.entries(isOperator() ? OPERATOR_PAGES : { ...TENANT_PAGES, ...DETAIL_PAGES }));
  const page = pages.get(path) ?? pages.get(path.replace(/\/[^/]*/, "/*"));
  if (!page) return () => [heading("No such page"), note("Choose one from the bar above.")];
  return mayOpen(page) ? page : () => outOfScope(SCOPES.get(page));
}

function outOfScope(scope) {
  const needed = scope === "full" ? "a full key" : "a train key or a full key";
  const reason = `This page needs ${needed}, and you signed in with a ${session.signedIn.scope} key.`;
  return [heading("Your key cannot use this page"), note(reason, " A teammate who has a full key can make you one.")];
}
