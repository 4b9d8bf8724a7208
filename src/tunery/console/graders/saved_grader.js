// One saved grader's page: its versions, an editor that saves the next one, and ways to try it.

import { get, request, route, unlessMissing } from "../lib/api.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { draftNames, storedDraft } from "../lib/drafts.js";
import { time } from "../lib/format.js";
import { latestOnly, poll } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { compositeControl } from "../components/form_drafts.js";
import { actionButton, checkbox, confirmOrStop, form } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { heading, note, notice, pagedList, panel, table } from "../components/widgets.js";
import { graderChooser } from "./grader_chooser.js";
import { auditPanel, tryPanel } from "./grader_trials.js";
import { graderAddress, graderKind, graderSource } from "./grader_view.js";
import { newJobLink, saveGrader } from "./graders.js";

const draftName = (name, version = "") => `saved grader ${name}@${version}`;

export async function savedGrader({ id: name, query, signal }) {
  const path = route`/graders/${name}`;
  const wanted = query.get("version");
  let latest = await get(path).catch(unlessMissing);
  // An edit that has not been saved is opened again, even if its version is no longer the latest or has been deleted.
  const version = Number(wanted) || editedVersions(name)[0] || latest?.version;
  const stored = version === latest?.version ? latest : await get(path, { version }).catch(unlessMissing);
  const grader = stored?.grader ?? storedDraft(draftName(name, version)).read()?.Grader?.given;
  if (!grader) return missing(name, latest && version);

  async function remove() {
    const expected = latest.version;
    confirmOrStop(`Delete ${name}, with every version up to ${expected}? Jobs and evaluations keep their own copies.`);
    await request("DELETE", path, { query: { expected_version: expected } }).catch(unlessMissing);
    for (const each of editedVersions(name)) storedDraft(draftName(name, each)).write(null);
    if (!signal.aborted) location.hash = "#/graders";
  }

  const top = h("section");
  const showTop = redrawOnChange(top, (newest) => [
    heading(
      name,
      h("span.note", `Version ${version}${newest === version ? ", the latest" : ""} · ${graderKind(grader)}`),
      may("train") &&
        newest &&
        h(
          "div.buttons",
          stored && newJobLink(newest === version ? name : `${name}@${version}`),
          actionButton("Delete", remove),
        ),
    ),
    !newest && notice("warn", "This grader has been deleted."),
    newest > version &&
      h("p.notice.warn", "This is not the latest version. ", versionLink(name, newest, `Open version ${newest}`)),
  ]);
  const editor = may("train") && (await editForm({ name, version, grader }, () => latest?.version ?? 0, signal));
  const versions = latest && (await pagedList(null, `${path}/history`, (items) => versionsTable(items, version)));
  const versionsPanel = panel("Versions", versions);

  async function show(current) {
    const isNew = current && current.id !== latest?.id;
    latest = current;
    showTop(latest?.version ?? 0);
    if (editor) editor.follow();
    versionsPanel.hidden = !latest || !versions;
    if (isNew) await versions?.refresh();
  }

  await show(latest);
  poll(
    signal,
    latestOnly(() => get(path).catch(unlessMissing), show),
    3,
  );
  const source = h("div", panel("Source", editor || graderSource(grader)), versionsPanel);
  if (!editor) return [top, source];
  // An audit finds a saved grader's marks by the definition's name, so an edit keeps that.
  const subject = { editor, read: () => ({ ...editor.read(), name: grader.name }) };
  return [top, h("div.columns", source, h("div", tryPanel(name, subject), await auditPanel(name, subject, signal)))];
}

/** Returns the versions of a grader that have an edit which has not been saved, newest first. */
function editedVersions(name) {
  const drafts = draftNames().filter((each) => each.startsWith(draftName(name)));
  return drafts.map((each) => Number(each.split("@")[1])).sort((first, second) => second - first);
}

function versionLink(name, version, text) {
  return h("a", { href: graderAddress(name, version) }, text);
}

function missing(name, version) {
  const reason = version ? `${name} has no version ${version}.` : "No grader is saved under this name.";
  const link = version
    ? versionLink(name, null, "Open the latest version")
    : h("a", { href: "#/graders" }, "All graders");
  return [heading(name), notice("warn", `${reason} It may have been deleted.`), h("p", link)];
}

/**
 * Returns the form that saves an edit of one version as the next. `latestVersion()` is 0 once the grader is deleted.
 * The form's `read()` gives the edited grader. Call its `follow()` when the latest version may have changed.
 */
async function editForm({ name, version, grader }, latestVersion, signal) {
  const chooser = await graderChooser("Grader", { start: grader, offerSaved: false });
  // The box is drawn again, without its tick, whenever another version is saved. A draft never holds the tick.
  const consent = compositeControl(h("div"), "consent", { get: () => null, set: () => {} });
  const showConsent = redrawOnChange(consent, (newest) => {
    const label = newest ? `Save this in place of version ${newest}, which is newer` : "Save this grader again";
    return newest !== version && checkbox(label);
  });

  async function save() {
    const expected = consent.querySelector("input")?.checked ? latestVersion() : version;
    const saved = await saveGrader(name, chooser.read(), expected).catch((error) => {
      if (error.param === "expected_version") error.message += " To save yours all the same, tick the box above.";
      throw error;
    });
    if (saved.version === version) throw new FieldError(chooser.querySelector("select"), "nothing has been changed.");
    if (!signal.aborted) location.hash = graderAddress(name, saved.version);
  }

  const hint = note("Saving adds a version. Jobs and evaluations keep the version that they started with.");
  const node = form({ button: "Save as a new version", draft: draftName(name, version) }, save, chooser, consent, hint);
  return Object.assign(node, { read: chooser.read, follow: () => showConsent(latestVersion()) });
}

function versionsTable(items, shown) {
  const edited = editedVersions(items[0]?.name);
  const columns = {
    Version: ({ name, version }) => [
      version === shown ? h("b", `Version ${version}`) : versionLink(name, version, `Version ${version}`),
      version !== shown && edited.includes(version) && note("You have an edit of it that is not saved."),
    ],
    Kind: ({ grader }) => graderKind(grader),
    Created: (saved) => time(saved.created_at),
  };
  return table(columns, items, "No versions.");
}
