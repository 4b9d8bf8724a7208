// Signs in, and shows the page that the address names.

import { signIn, signOut } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { action, form, input, problem } from "./components/forms.js";
import { aliases } from "./pages/aliases.js";
import { deployments } from "./pages/deployments.js";
import { evaluation, evaluations } from "./pages/evaluations.js";
import { job } from "./pages/job.js";
import { jobs, queue } from "./pages/jobs.js";
import { keys } from "./pages/keys.js";
import { models } from "./pages/models.js";
import { newJob } from "./pages/new_job.js";
import { playground } from "./pages/playground.js";
import { pools } from "./pages/pools.js";
import { review } from "./pages/review.js";
import { tenants } from "./pages/tenants.js";
import { usage } from "./pages/usage.js";
import { heading, note, panel } from "./components/widgets.js";

const FOR_TENANTS = { jobs, playground, models, aliases, deployments, evaluations, keys, usage };
const FOR_OPERATORS = { tenants, queue, pools };
const INNER = { "jobs/new": newJob, "jobs/*": job, "jobs/*/review": review, "evaluations/*": evaluation };

const [bar, main, outage] = ["#bar", "main", "#outage"].map((name) => document.querySelector(name));
let signedIn = null;
let visit = new AbortController();

function leave() {
  visit.abort();
  outage.textContent = "";
  return (visit = new AbortController()).signal;
}

function brand() {
  return h("a.brand", { href: "#/" }, h("img", { src: "/console/icon.svg", alt: "" }), "Tunery");
}

function askForKey(reason) {
  leave();
  signedIn = null;
  const enter = async ({ key }) => {
    if (!/^[\x20-\x7e]+$/.test(key.trim())) throw new Error("This key is not valid. Copy it again.");
    signedIn = await signIn(key.trim());
    await show();
  };
  const asking = form("Sign in", enter, input("API key", "key", { type: "password", required: true }));
  if (reason) asking.append(problem(reason));
  const help = note(
    "Use your team's key, or the admin key. An operator makes a team's with ",
    h("code", "tunery tenants create"),
    ".",
  );
  document.title = "Sign in · Tunery";
  fill(bar, brand());
  fill(main, h("div.narrow", heading("Sign in"), panel("", asking, help)));
  asking.elements.key.focus();
}

function showBar(sections, current) {
  const link = (name) => h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, name);
  const onclick = () =>
    signOut().then(
      () => location.replace("/console"),
      (error) => main.prepend(problem(error)),
    );
  fill(
    bar,
    h("button.skip", { onclick: () => main.focus() }, "Skip to the page"),
    brand(),
    h("nav", Object.keys(sections).map(link)),
    h("div.account", h("span", signedIn.tenant ?? "Operator"), h("button.plain", { onclick }, "Sign out")),
  );
}

async function show() {
  if (!signedIn) return;
  const signal = leave();
  const sections = signedIn.tenant === null ? FOR_OPERATORS : FOR_TENANTS;
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, id, ...rest] = (path || Object.keys(sections)[0]).split("/");
  const pages = new Map(Object.entries({ ...sections, ...(signedIn.tenant === null ? {} : INNER) }));
  const page = pages.get(path || section) ?? pages.get([section, "*", ...rest].join("/"));
  showBar(sections, section);
  const focused = document.activeElement;
  main.ariaBusy = "true";
  let content = [heading("No such page"), note("Choose one from the bar above.")];
  try {
    if (page) content = await page({ id: id && decodeURIComponent(id), query: new URLSearchParams(query), signal });
  } catch (error) {
    content = [heading("This page could not be shown"), problem(error), action("Try again", show)];
  }
  main.ariaBusy = null;
  if (signal.aborted) return;
  main.replaceChildren();
  fill(main, content);
  // Someone who moved along the bar while the page loaded keeps their place.
  if (document.activeElement === focused || !bar.contains(document.activeElement)) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  document.title = `${main.querySelector("h1").textContent} · Tunery`;
}

addEventListener("hashchange", show);
addEventListener("signedout", (event) => signedIn && askForKey(event.detail));
signIn().then(
  (found) => ((signedIn = found), show()),
  (error) => askForKey(error.status === 401 ? null : error),
);
