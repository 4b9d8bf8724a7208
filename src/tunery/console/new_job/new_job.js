// The New job page. `?from=ID` fills it as that job was asked for, and `?file=ID` and `?grader=NAME` make those choices.

import { get, request, route, withQuery } from "../lib/api.js";
import { same } from "../lib/comparing.js";
import { h } from "../lib/dom.js";
import { draftNames, storedDraft } from "../lib/drafts.js";
import { keepDraft } from "../components/form_drafts.js";
import { heading, note } from "../components/widgets.js";
import { jobName } from "../jobs/job_progress.js";
import { jobForm } from "./job_form.js";
import { startPanel } from "./start_panel.js";

const PAGE = "#/jobs/new";

export async function newJob({ query, signal }) {
  const origin = Object.fromEntries(["from", "file", "grader"].map((name) => [name, query.get(name)]));
  // A draft is named after its page's address, so that starting from a job, a file or a grader overwrites no other.
  const address = withQuery(PAGE, origin);
  const stored = storedDraft(address);
  const [form, earlier] = await Promise.all([jobForm(signal), origin.from && earlierJob(origin.from)]);
  if (earlier?.body) await form.choose(earlier.body);
  form.preselect(origin);

  function showJob(job, values) {
    // A user who left meanwhile may have come back and typed more, into a later copy of this page.
    if (same(stored.read(), draft.edits()) || !signal.aborted) draft.sent(values);
    if (signal.aborted) return;
    history.replaceState(null, "", withQuery(PAGE, { from: job.id })); // Back then shows what was sent
    location.hash = route`#/jobs/${job.id}`;
  }

  const page = h("div.steps", { "data-form": true }, heading("New job"), form.panels);
  page.append(startPanel(page, form, signal, showJob));
  const draft = keepDraft(address, page);
  await form.loaded();
  page.firstChild.after(h("div.above-steps", earlier && originNote(earlier), draft.notice, otherDrafts(address)));
  return page;
}

/** Returns a job with the `body` of the request that would start it again, or nothing of either if it is deleted. */
async function earlierJob(id) {
  const path = route`/fine_tuning/jobs/${id}`;
  // A seed can have more digits than a JavaScript number holds.
  const keepSeed = (name, value, context) =>
    name === "seed" && value > Number.MAX_SAFE_INTEGER && context ? context.source : value;
  try {
    const [job, response] = await Promise.all([get(path), request("GET", `${path}/request`)]);
    return { job, body: JSON.parse(await response.text(), keepSeed) };
  } catch (error) {
    if (error.status === 404) return {};
    throw error;
  }
}

function originNote({ job }) {
  if (!job) return h("p.notice.warn", "The job to start from no longer exists, so its settings are not filled in.");
  return note(
    "Filled in from ",
    h("a", { href: route`#/jobs/${job.id}` }, jobName(job)),
    job.finished_at ? "." : ", which has not ended. Starting another does not stop it.",
    job.grader_version > 1 && " Its grader was revised, and this is the latest.",
    job.forked_from && " It is a fork, so this starts where the fork did.",
    job.created_by?.via === "schedule" && " A schedule started it, and deletes its data when the cycle ends.",
    job.method.type === "external" && " A trainer has no data or grader of its own, so choose those.",
  );
}

/** Links to the unsent jobs that were begun at another address, which the user could not otherwise find. */
function otherDrafts(address) {
  const link = (href) => {
    const [[kind, value] = []] = new URLSearchParams(href.split("?")[1]);
    const text = { from: `from ${value}`, file: `with ${value}`, grader: `with the grader ${value}` }[kind];
    return h("li", h("a", { href }, `The job that you began ${text ?? "from an empty form"}`));
  };
  const others = draftNames().filter((name) => name.startsWith(PAGE) && name !== address);
  return others.length > 0 && h("div.note", "Also kept, and not yet started:", h("ul", others.sort().map(link)));
}
