// The console's entry point: signs in, and shows the page that the URL's hash names.

import { signIn, signOut } from "./lib/api.js";
import { fill, h } from "./lib/dom.js";
import { draftNames, storedDraft } from "./lib/drafts.js";
import { session } from "./lib/session.js";
import { actionButton, form, input } from "./components/forms.js";
import { forgetOneTimeKeys, hasKeyOnShow, oneTimeKeys } from "./components/one_time_keys.js";
import { errorMessage } from "./components/problems.js";
import { heading, note, panel } from "./components/widgets.js";
import { pageAt, sections } from "./pages.js";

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
  const help = note("Use a key of your team's. An operator signs in with the admin key, and creates teams here.");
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
  sessionStorage.clear();
  forgetOneTimeKeys();
  location.replace("/console");
}

/** Returns the tenant's name above the key's name and scope. */
function whoIsSignedIn() {
  const { tenant, key_name: keyName, scope } = session.signedIn;
  const lines = tenant === null ? ["Operator"] : [tenant, `${scope} key: ${keyName}`];
  return h(
    "div",
    lines.map((line) => h("span", { title: line }, line)),
  );
}

function showBar(current) {
  const link = (name) => h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, name);
  fill(
    bar,
    h("button.skip", { onclick: () => main.focus() }, "Skip to the page"),
    brand(),
    h("nav", sections().map(link)),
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
  const [path, query] = (location.hash.replace(/^#\/?/, "") || sections()[0]).split("?");
  const [section, id] = path.split("/");
  showBar(section);
  const focused = document.activeElement;
  main.ariaBusy = "true";
  let content;
  try {
    content = await pageAt(path)({ id: id && decodeURIComponent(id), query: new URLSearchParams(query), signal });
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
