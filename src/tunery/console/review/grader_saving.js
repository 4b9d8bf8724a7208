// Saves the edit of a job's grader as the next version of the saved grader that it was copied from.

import { get, route, send, unlessMissing, withQuery } from "../lib/api.js";
import { checkbox } from "../components/forms.js";
import { note } from "../components/widgets.js";
import { savedOrigin } from "../graders/grader_view.js";
import { grewFrom } from "./grader_drafts.js";

export class GraderSaving {
  #latest = new Map(); // each saved grader's latest version by its name, or null if it has been deleted

  /** Fetches the saved graders that these drafts were copied from. */
  async refresh(drafts) {
    const names = new Set(drafts.map((draft) => originOf(draft).name).filter(Boolean));
    await Promise.all([...names].map((name) => this.#fetch(name)));
    for (const draft of drafts) {
      // A save whose reply was lost shows up here.
      const latest = this.#latest.get(originOf(draft).name);
      const { saving } = draft.state;
      if (saving && latest?.version > saving.over && grewFrom(latest.grader, saving.grader)) recordSave(draft, latest);
    }
  }

  /**
   * Returns what the draft's checkbox offers, or null if its grader is not a saved one. A tick holds only for the
   * version `over` that it was given for, and `later` says whether that version is someone else's.
   */
  offer(draft) {
    const { name, version } = originOf(draft);
    const over = this.#latest.get(name)?.version;
    if (!over) return null;
    const { saveChoice, savedVersion } = draft.state;
    const later = over > (savedVersion ?? version);
    const checked = saveChoice?.over === over ? saveChoice.checked : !later && saveChoice?.checked !== false;
    return { name, over, later, checked, savedVersion };
  }

  /** Returns the checkbox for an `offer`. */
  checkbox(draft, { name, over, later, checked, savedVersion }, onChange) {
    const onchange = (event) => {
      draft.update({ saveChoice: { over, checked: event.target.checked } });
      onChange();
    };
    const warning = later ? `, in place of its later version ${over}` : "";
    return [
      checkbox(`Save an edit as the next version of ${name}${warning}`, { checked, onchange }),
      savedVersion && note(`You saved an edit as version ${savedVersion} of ${name}.`),
    ];
  }

  /** Returns the grader to send for an edit, after saving it if its `offer` is ticked. */
  async prepare({ draft, grader, offer }) {
    const { name } = originOf(draft);
    const keepsName = name && grader.name === draft.state.base.name;
    // An edit that is not saved must not pass for the saved version that it came from.
    if (!offer?.checked) return keepsName ? { ...grader, name: `${name} (edited)` } : grader;
    draft.update({ saving: { grader, over: offer.over } });
    const saved = await send("PUT", withQuery(route`/graders/${name}`, { expected_version: offer.over }), { grader });
    this.#latest.set(name, saved);
    recordSave(draft, saved);
    return { type: "saved", name, version: saved.version };
  }

  async #fetch(name) {
    const latest = await get(route`/graders/${name}`).catch(unlessMissing);
    const isOutdated = latest && latest.version < this.#latest.get(name)?.version; // a save overtook this request
    if (!isOutdated) this.#latest.set(name, latest);
  }
}

/** Returns the `name` and `version` of the saved grader that a draft began as. Both are missing if there is none. */
function originOf(draft) {
  return savedOrigin(draft.state.base) ?? {};
}

function recordSave(draft, { version }) {
  draft.update({ saving: null, savedVersion: version });
}
