// Chooses a dataset, or uploads one, and previews its rows.

import { get, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { action, attempt, field, fields, input, select } from "./forms.js";
import { row } from "./transcript.js";
import { note } from "./widgets.js";

/** Its `read` gives the file's id, or null. `supervised` says how the rows are to be read. */
export async function fileChooser(label, { supervised = () => false, optional = false } = {}) {
  const option = (file) => [file.id, `${file.filename}, ${time(file.created_at)}`];
  const files = (await get("/files", { limit: 200 })).data.map(option);
  const choice = select([["", optional ? "None" : "Choose or upload one"], ...files], {
    onchange: () => attempt(choice, preview),
  });
  let picked;
  const pick = () => {
    [picked] = picker.files;
    picker.value = ""; // or choosing the same file again, once it is mended, would do nothing
    attempt(picker, upload);
  };
  const picker = h("input", { type: "file", onchange: pick });
  const onkeydown = (event) => event.key === "Enter" && (event.preventDefault(), attempt(picker, upload));
  const columns = Object.entries({ user: "Prompt column", system: "System column", assistant: "Answer column" }).map(
    ([role, name]) => [role, input(name, null, { onkeydown })],
  );
  const shown = h("div.preview");

  async function upload() {
    if (!picked) throw new Error("Choose a file to upload.");
    const body = new FormData();
    body.set("purpose", "fine-tune");
    body.set("file", picked);
    for (const [role, { control }] of columns)
      if (control.value.trim()) body.set(`columns[${role}]`, control.value.trim());
    fill(shown);
    const file = await send("POST", "/files", body);
    choice.add(new Option(option(file)[1], file.id, false, true), 1);
    await preview();
  }

  async function preview() {
    const id = choice.value;
    fill(shown);
    if (!id) return;
    const { data, has_more } = await get(route`/files/${id}/preview`, { supervised: supervised() });
    const [first, ...rest] = data.map(({ line, item }) => h("article.row", h("span.note", `Line ${line}`), row(item)));
    const more = rest.length > 0 && h("details", h("summary", has_more ? "The next rows" : "The other rows"), rest);
    if (id === choice.value) fill(shown, first, more);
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
      note("For a file that has neither “messages” nor “prompt”. Only supervised jobs read the answer column."),
      fields(columns.map(([, box]) => box)),
      action("Upload with these columns", upload),
    ),
    shown,
  );
  return Object.assign(node, { read, refresh: () => attempt(choice, preview) });
}
