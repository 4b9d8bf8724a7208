// What can be done with a stored file: start a job on it, download it or delete it.

import { get, route, send } from "../lib/api.js";
import { h, saveAs } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { may } from "../lib/session.js";
import { actionButton, confirmOrStop } from "../components/forms.js";
import { fileLabel } from "./file_menu.js";
import { fileContent } from "./file_requests.js";

export function fileButtons(file, onDeleted) {
  return h(
    "div.buttons",
    may("train") && h("a.button", { href: route`#/jobs/new?file=${file.id}` }, "New job"),
    actionButton("Download", async () => saveAs(file.filename, await fileContent(file))),
    may("train") && actionButton("Delete", () => deleteFile(file).then(onDeleted)),
  );
}

/** Deletes a file once the user has been told what uses it now. A file that has already gone counts as deleted. */
export async function deleteFile(file) {
  try {
    const uses = await get(route`/files/${file.id}/uses`);
    const needing = uses.data.filter((use) => use.needs_file);
    if (needing.length)
      throw new Error(`${file.filename} cannot be deleted while it is needed by ${needing.map(useName).join(", ")}.`);
    confirmOrStop(`Delete ${fileLabel(file)} for good? ${consequences(uses)}`);
    await send("DELETE", route`/files/${file.id}`);
  } catch (error) {
    if (error.status !== 404) throw error;
  }
}

function useName({ kind, name, id }) {
  if (kind === "schedule") return `the schedule of ${name}`;
  return `the ${kind} ${name ? `${name} (${id})` : id}`;
}

function consequences({ data, has_more }) {
  if (!data.length) return "No job or evaluation uses it.";
  const byKind = Map.groupBy(data, (use) => use.kind);
  const counts = [...byKind].map(([kind, uses]) => plural(uses.length, kind)).join(" and ");
  const forks = byKind.has("job") ? " A job cannot be forked or started again without its file." : "";
  return `It was used by ${has_more ? "at least " : ""}${counts}, whose results and models stay.${forks}`;
}
