// Uploads a grader's or an environment's folder, by the same rules as `sdk/grader_source/folders.py`.

import { send } from "../lib/api.js";
import { count } from "../lib/format.js";
import { zip } from "./zip.js";

const MAX_FILES = 2000;
const MAX_MEGABYTES = 64;

/**
 * Uploads the files that a folder picker gave, and returns `{definition, sent, leftOut}`.
 * `definition` is the API's form of the folder, whose entry point is the file `main`. The other two count its files.
 */
export async function uploadFolder(picked, main) {
  const all = new Map(picked.map((file) => [file.webkitRelativePath.replace(/^[^/]*\//, ""), file]));
  if (!all.has(main))
    throw new Error(`there is no ${main} at the top of this folder. Choose the folder that holds it.`);
  const source = await readSource(all.get(main));
  const files = [...all].filter(([path]) => path !== main && !isLeftOut(path, all));
  if (files.length > MAX_FILES)
    throw new Error(`this has more than ${count(MAX_FILES)} files. Use a folder with only what is needed.`);
  if (files.reduce((bytes, [, file]) => bytes + file.size, 0) > MAX_MEGABYTES * 2 ** 20)
    throw new Error(`this holds more than ${MAX_MEGABYTES} MB. Use a folder with only what is needed.`);
  const name = folderName(picked).replace(/(?<=.)\.[^.]+$/, "");
  const definition = { type: "python", name, ...(main === "grader.py" ? await readScript(source) : { source }) };
  if (files.length) definition.bundle = await uploadBundle(files);
  return { definition, sent: files.length + 1, leftOut: all.size - files.length - 1 };
}

export function folderName(picked) {
  return picked[0]?.webkitRelativePath.split("/")[0] ?? "";
}

/** Returns whether a file is hidden (so it may hold secrets), or is in a cache or a virtual environment. */
function isLeftOut(path, all) {
  const names = path.split("/");
  const isUnwanted = (folder, depth) =>
    folder === "__pycache__" || all.has([...names.slice(0, depth + 1), "pyvenv.cfg"].join("/"));
  return names.some((name) => name.startsWith(".")) || names.slice(0, -1).some(isUnwanted);
}

/** Reads source code in the encoding that Python would use, and with Python's line endings. */
async function readSource(file) {
  const bytes = await file.arrayBuffer();
  const declaration = /^(?:[ \t\f]*(?:#.*)?\r?\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)/;
  const [, declared = "utf-8"] = new TextDecoder().decode(bytes).match(declaration) ?? [];
  const encoding = declared
    .replaceAll("_", "-")
    .replace(/^latin-/i, "latin")
    .replace(/-sig$/i, "");
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes).replace(/\r\n?/g, "\n");
  } catch {
    throw new Error(`${file.name} is not UTF-8 text. Save it as UTF-8.`);
  }
}

/** Returns a grader's fields for its file. Of a training script, they keep only the reward functions. */
async function readScript(text) {
  const { source, functions, weights } = await send("POST", "/graders/read_script", { source: text });
  return functions ? { source, functions, weights } : { source };
}

async function uploadBundle(files) {
  const body = new FormData();
  body.set("file", await zip(files.sort(([first], [second]) => (first < second ? -1 : 1))), "grader.zip");
  return (await send("POST", "/graders/bundles", body)).id;
}
