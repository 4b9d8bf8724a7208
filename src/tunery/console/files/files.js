// The Files page: the tenant's datasets, and a field to upload another.

import { route } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { size, time } from "../lib/format.js";
import { may } from "../lib/session.js";
import { field, fields, runAndShowError } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { code, heading, note, pagedList, panel, table } from "../components/widgets.js";
import { fileButtons } from "./file_buttons.js";
import { FORMATS, uploadFile } from "./file_requests.js";

export async function files({ signal }) {
  const columns = {
    Name: (file) => [h("a", { href: route`#/files/${file.id}` }, file.filename), note(code(file.id))],
    Size: (file) => size(file.bytes),
    Created: (file) => [time(file.created_at), file.expires_at && note(`Expires ${time(file.expires_at)}`)],
    Actions: (file) => fileButtons(file, () => list.refresh()),
  };
  const empty = "No files yet. A file holds the prompts that a job trains on, or that an evaluation tests with.";
  const list = await pagedList(signal, "/files", (items) => table(columns, items, empty));
  return [heading("Files"), may("train") && uploadPanel(signal), panel("", list)];
}

/** Returns the field that uploads a file, and then opens its page, where its rows are checked. */
function uploadPanel(signal) {
  const status = h("div", { "aria-live": "polite" });
  let latest;

  async function upload() {
    const [content] = picker.files;
    picker.value = ""; // otherwise choosing the same file again, after fixing it, fires no event
    if (!content) return;
    latest = content;
    const progress = status.appendChild(note(`Uploading ${content.name}…`));
    try {
      const file = await uploadFile(content);
      if (latest === content && !signal.aborted) location.hash = route`#/files/${file.id}`;
    } catch (error) {
      throw new FieldError(picker, `${content.name} was not uploaded. ${error.message}`);
    } finally {
      progress.remove();
    }
  }

  const picker = h("input", { type: "file", onchange: () => runAndShowError(picker, upload) });
  return panel("", fields(field("Upload a file", picker, FORMATS)), status);
}
