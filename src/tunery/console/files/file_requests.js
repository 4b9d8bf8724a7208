// The requests that upload a file, copy it and read its rows.

import { request, route } from "../lib/api.js";

export const FORMATS = "JSONL, JSON, CSV, TSV, .xlsx, Parquet or gzip";
const MAX_MEGABYTES = 512;
const RETRY_MILLISECONDS = 1000;

/** Stores a browser's File, and returns it as the API describes it. */
export async function uploadFile(content, { columns = {}, signal } = {}) {
  // The server closes the connection on a larger one, and the browser would lose the reason.
  if (content.size > MAX_MEGABYTES * 2 ** 20) throw new Error(`A file may have at most ${MAX_MEGABYTES} MB.`);
  const body = new FormData();
  body.set("purpose", "fine-tune");
  body.set("file", content);
  for (const [option, value] of Object.entries(columns)) body.set(`columns[${option}]`, value);
  return (await request("POST", "/files", { body, signal })).json();
}

/** Fetches a stored file's bytes, as a browser's File. */
export async function fileContent(file, signal) {
  const response = await request("GET", route`/files/${file.id}/content`, { signal });
  return new File([await response.blob()], file.filename, { lastModified: file.created_at * 1000 });
}

/** Gets a file's "preview", "check" or "columns". The server runs only a few at once, so this waits for its turn. */
export async function readFile(id, what, query, signal) {
  for (;;) {
    try {
      return await (await request("GET", route`/files/${id}/${what}`, { query, signal })).json();
    } catch (error) {
      if (error.status !== 429) throw error;
      await new Promise((resume) => setTimeout(resume, RETRY_MILLISECONDS));
    }
  }
}
