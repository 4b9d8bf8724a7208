// Chooses a dataset, or uploads one, and previews its rows.

import { get, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { actionButton, field, fields, input, runAndShowError, select } from "./forms.js";
import { datasetRow } from "./transcript.js";
import { note } from "./widgets.js";

/**
 * Returns an element whose `read()` gives the chosen file's id, or null, and whose `refresh()` reloads the preview.
 * `supervised()` says whether to preview the rows as supervised examples.
 */
export async function fileChooser(label, { supervised = () => false, optional = false } = {}) {
  const option = (file) => [file.id, `${file.filename}, ${time(file.created_at)}`];
  const files = (await get("/files", { limit: 200 })).data.map(option);
  const choice = select([["", optional ? "None" : "Choose or upload one"], ...files], {
    onchange: () => runAndShowError(choice, preview),
  });
  let pickedFile;
  const pick = () => {
    [pickedFile] = picker.files;
    picker.value = ""; // otherwise choosing the same file again, after fixing it, fires no event
    runAndShowError(picker, upload);
  };
  const picker = h("input", { type: "file", onchange: pick });
  const onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    runAndShowError(picker, upload);
  };
  const columns = Object.entries({ user: "Prompt column", system: "System column", assistant: "Answer column" }).map(
    ([role, name]) => [role, input(name, null, { onkeydown })],
  );
  const previewBox = h("div.preview");

  async function upload() {
    if (!pickedFile) throw new Error("Choose a file to upload.");
    const body = new FormData();
    body.set("purpose", "fine-tune");
    body.set("file", pickedFile);
    for (const [role, { control }] of columns)
      if (control.value.trim()) body.set(`columns[${role}]`, control.value.trim());
    fill(previewBox);
    const file = await send("POST", "/files", body);
    choice.add(new Option(option(file)[1], file.id, false, true), 1);
    await preview();
  }

  async function preview() {
    const id = choice.value;
    fill(previewBox);
    if (!id) return;
    const { data, has_more } = await get(route`/files/${id}/preview`, { supervised: supervised() });
    const [first, ...rest] = data.map(({ line, item }) =>
      h("article.row", h("span.note", `Line ${line}`), datasetRow(item)),
    );
    const more = rest.length > 0 && h("details", h("summary", has_more ? "The next rows" : "The other rows"), rest);
    if (id === choice.value) fill(previewBox, first, more);
  }

  function read() {
    if (!choice.value && !optional) throw new Error(`${label}: choose or upload a file.`);
    return choice.value || null;
  }

  const node = h(
    "section",
    fields(field(label, choice), field(`Upload ${label.toLowerCase()}`, picker, "JSONL, JSON, CSV, TSV or Parquet")),
    h(
      "details",
      h("summary", "Name the columns"),
      note("For a file that has no “messages” or “prompt” column. Only supervised jobs read the answer column."),
      fields(columns.map(([, box]) => box)),
      actionButton("Upload with these columns", upload),
    ),
    previewBox,
  );
  return Object.assign(node, { read, refresh: () => runAndShowError(choice, preview) });
}
