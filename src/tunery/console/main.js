// The console's entry point: signs in, and shows the page that the URL's hash names.
//
// A page is an async function of `{id, query, signal}` that returns its elements. `signal` aborts when the user leaves.

import { signIn, signOut } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { draftNames, storedDraft } from "./lib/drafts.js";
import { session } from "./lib/session.js";
import { actionButton, form, input } from "./components/forms.js";
import { forgetOneTimeKeys, hasKeyOnShow, oneTimeKeys } from "./components/one_time_keys.js";
import { mayOpen, outOfScope, whoIsSignedIn } from "./components/key_scope.js";
import { errorMessage } from "./components/problems.js";
import { heading, note, panel } from "./components/widgets.js";
import { aliases } from "./serving/aliases.js";
import { deployments } from "./serving/deployments.js";
import { endpoints } from "./graders/endpoints.js";
import { evaluation } from "./evaluations/evaluation.js";
import { evaluations } from "./evaluations/evaluations.js";
import { file } from "./files/file.js";
import { files } from "./files/files.js";
import { graders } from "./graders/graders.js";
import { job } from "./jobs/job.js";
import { jobs, queue } from "./jobs/jobs.js";
import { keys } from "./accounts/keys.js";
import { ledger } from "./operator/ledger.js";
import { marks } from "./review/marks.js";
import { models } from "./serving/models.js";
import { newJob } from "./new_job/new_job.js";
import { playground } from "./serving/playground.js";
import { pools } from "./operator/pools.js";
import { review } from "./review/review.js";
import { savedGrader } from "./graders/saved_grader.js";
import { storage } from "./accounts/storage.js";
import { tenants } from "./operator/tenants.js";
import { usage } from "./accounts/usage.js";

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

const [bar, main, outage] = ["#bar", "main", "#outage"].map((name) => document.querySelector(name));
const HEALTH_SECONDS = 15;
let pageController = new AbortController();

/** Stops the current page's polling, and returns the signal for the next page. */
function leavePage() {
  pageController.abort();
  outage.textContent = "";
  pageController = new AbortController();
  return pageController.signal;
}

function brand() {
  return h("a.brand", { href: "#/" }, h("img", { src: "/console/icon.svg", alt: "" }), "Tunery");
}

function askForKey(reason) {
  leavePage();
  session.signedIn = null;
  const submit = async ({ key }) => {
    if (!/^[\x20-\x7e]+$/.test(key.trim())) throw new Error("This key is not valid. Copy it again.");
    session.signedIn = await signIn(key.trim());
    await showPage();
  };
  const signInForm = form({ button: "Sign in" }, submit, input("API key", "key", { type: "password", required: true }));
  if (reason) signInForm.append(errorMessage(reason));
  const help = note(
    "Use your team's key, or the admin key. An operator creates a team and its key with ",
    h("code", "tunery tenants create"),
    ".",
  );
  document.title = "Sign in · Tunery";
  fill(bar, brand());
  fill(main, oneTimeKeys, h("div.narrow", heading("Sign in"), panel("", signInForm, help)));
  signInForm.elements.key.focus();
}

/** Signs out, and deletes the drafts, which the next user of this browser must not find. */
async function leave() {
  const drafts = draftNames().map(storedDraft);
  if (hasKeyOnShow() && !confirm("A new key is still on show, and cannot be shown again. Sign out?")) return;
  if (drafts.length && !confirm("Signing out discards what you have typed and not sent. Sign out?")) return;
  try {
    await signOut();
  } catch (error) {
    return main.prepend(errorMessage(error));
  }
  for (const draft of drafts) draft.write(null);
  forgetOneTimeKeys();
  location.replace("/console");
}

function showBar(sections, current) {
  const link = (name) => h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, name);
  fill(
    bar,
    h("button.skip", { onclick: () => main.focus() }, "Skip to the page"),
    brand(),
    h("nav", Object.keys(sections).filter(mayOpen).map(link)),
    h("div.account", whoIsSignedIn(), h("button.plain", { onclick: leave }, "Sign out")),
  );
}

/** Shows a banner for as long as the server cannot bill, or is short of disk. Pages report other failures. */
async function showHealth() {
  if (document.hidden) return;
  const health = await fetch("/healthz?reachable=true")
    .then((response) => response.json())
    .catch(() => ({}));
  document.querySelector("#health").textContent = health.message ?? "";
}

async function showPage() {
  if (!session.signedIn) return;
  showHealth();
  const signal = leavePage();
  const sections = session.signedIn.tenant === null ? OPERATOR_PAGES : TENANT_PAGES;
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, id, ...rest] = (path || Object.keys(sections)[0]).split("/");
  const pages = new Map(Object.entries({ ...sections, ...(session.signedIn.tenant === null ? {} : DETAIL_PAGES) }));
  const page = pages.get(path || section) ?? pages.get([section, "*", ...rest].join("/"));
  showBar(sections, section);
  const focused = document.activeElement;
  main.ariaBusy = "true";
  let content = [heading("No such page"), note("Choose one from the bar above.")];
  try {
    if (!mayOpen(path)) content = outOfScope(path);
    else if (page)
      content = await page({ id: id && decodeURIComponent(id), query: new URLSearchParams(query), signal });
  } catch (error) {
    content = [heading("This page could not be shown"), errorMessage(error), actionButton("Try again", showPage)];
  }
  main.ariaBusy = null;
  if (signal.aborted) return;
  main.replaceChildren();
  fill(main, oneTimeKeys, content);
  // Move the keyboard focus to the page, unless the user moved it along the navigation bar while the page loaded.
  if (document.activeElement === focused || !bar.contains(document.activeElement)) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  document.title = `${main.querySelector("h1").textContent} · Tunery`;
}

setInterval(showHealth, HEALTH_SECONDS * 1000);
addEventListener("hashchange", showPage);
addEventListener("signedout", (event) => session.signedIn && askForKey(event.detail));
signIn().then(
  (reply) => {
    session.signedIn = reply;
    return showPage();
  },
  (error) => askForKey(error.status === 401 ? null : error),
);
