// Chooses a dataset, or uploads one, and previews its rows.

import { get, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { time } from "../lib/format.js";
import { actionButton, field, fields, input, runAndShowError, select } from "../components/forms.js";
import { announceChange, compositeControl } from "../components/form_drafts.js";
import { FieldError, clearErrors } from "../components/problems.js";
import { datasetRow } from "../components/transcript.js";
import { note } from "../components/widgets.js";

const FORMATS = "JSONL, JSON, CSV, TSV, .xlsx, Parquet or gzip";

/** Waits until no file chooser in `root` is uploading or checking its file. Call it before their `read()`. */
export function filesChecked(root) {
  return Promise.all([...root.querySelectorAll(".file-chooser")].map((chooser) => chooser.checked()));
}

/**
 * Returns a composite control for choosing a file. `param` is the API's parameter for it, and `supervised()` says
 * whether to read its rows as supervised examples. Pass the page's `signal` too. The control has:
 * - `read()`, which gives the file's id or null. It throws a FieldError if the file is refused or not yet checked.
 * - `checked()`, which waits for any upload or check that is under way, and never throws.
 * - `choose(id)`, which chooses a stored file, or none for null.
 * - `refresh()`, to call when `supervised()` has changed.
 */
export async function fileChooser(label, { supervised = () => false, optional = false, param } = {}) {
  let work = Promise.resolve();
  let refusal = null;
  const begin = (task) => {
    refusal = "its file is still being checked.";
    clearErrors(node);
    const mine = task().then(
      () => work === mine && (refusal = null),
      (error) => {
        if (work !== mine) return;
        refusal = error.message;
        runAndShowError(choice, read);
      },
    );
    return (work = mine);
  };
  const option = (file) => [file.id, `${file.filename}, ${time(file.created_at)}`];
  const files = (await get("/files", { limit: 200 })).data.map(option);
  const choice = select([["", optional ? "None" : "Choose or upload one"], ...files], {
    "data-param": param,
    onchange: () => begin(preview),
  });
  let pickedFile;
  const pick = () => {
    [pickedFile] = picker.files;
    picker.value = ""; // otherwise choosing the same file again, after fixing it, fires no event
    begin(upload);
  };
  const picker = h("input", { type: "file", onchange: pick });
  const onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    begin(upload);
  };
  const textField = (option, name, hint) => input(name, null, { onkeydown }, `columns[${option}]${hint ?? ""}`);
  const suspectRows = select([["", "Refuse the file"], "skip", "keep"]);
  const template = h("textarea", { rows: 3, placeholder: "{{context}}\n\n{{question}}" });
  // Each hint has the option's name, because that is how a refusal's advice names it.
  const columns = {
    user: textField("user", "Prompt column"),
    system: textField("system", "System column"),
    assistant: textField("assistant", "Answer column"),
    ignore: textField("ignore", "Columns for the grader alone", ", with commas between them"),
    sheet: textField("sheet", "Sheet"),
    suspect_rows: field("Totals and bad answers", suspectRows, "columns[suspect_rows]"),
    template: field("Prompt template", template, "columns[template], in place of a prompt column"),
  };
  const previewBox = h("div.preview");

  async function upload() {
    if (!pickedFile) throw new Error("Choose a file to upload.");
    const body = new FormData();
    body.set("purpose", "fine-tune");
    body.set("file", pickedFile);
    for (const [name, { control }] of Object.entries(columns))
      if (control.value.trim()) body.set(`columns[${name}]`, control.value.trim());
    fill(previewBox);
    const file = await send("POST", "/files", body);
    choice.add(new Option(option(file)[1], file.id, false, true), 1);
    announceChange(node);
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
    if (refusal) throw new FieldError(choice, refusal);
    if (!choice.value && !optional) throw new FieldError(choice, "choose or upload a file.");
    return choice.value || null;
  }

  function choose(id) {
    if (id && ![...choice.options].some(({ value }) => value === id)) choice.add(new Option(id, id));
    choice.value = id ?? "";
    announceChange(node);
    return begin(preview);
  }

  async function checked() {
    for (let awaited; awaited !== work;) await (awaited = work);
  }

  const node = h(
    "section.file-chooser",
    fields(field(label, choice), field(`Upload ${label.toLowerCase()}`, picker, FORMATS)),
    h(
      "details",
      h("summary", "Name the columns"),
      note("Say how to make the prompt, if the file is refused or its preview is not what you want."),
      fields(Object.values(columns)),
      actionButton("Upload with these columns", () => begin(upload)),
    ),
    previewBox,
  );
  compositeControl(node, label, { get: () => ({ file: choice.value }), set: ({ file }) => choose(file) });
  return Object.assign(node, { read, checked, choose, refresh: () => begin(preview) });
}
