// Shows a grader's definition for reading, and links to the saved grader that it is a copy of.

import { route, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { humanize } from "../lib/format.js";
import { note } from "../components/widgets.js";

/** Returns `{name, version}` if the API has named this definition as a saved grader's, as in "tone@2". Otherwise null. */
export function savedOrigin(grader) {
  const [, name, version] = `${grader?.name}`.match(/^([\w.-]+)@(\d+)$/) ?? [];
  return name ? { name, version: Number(version) } : null;
}

export function graderAddress(name, version) {
  return withQuery(route`#/graders/${name}`, { version });
}

/** Names a grader, with a link if it is a copy of a saved one. */
export function graderName(grader) {
  const saved = savedOrigin(grader);
  if (saved)
    return h("a", { href: graderAddress(saved.name, saved.version) }, `${saved.name}, version ${saved.version}`);
  return grader.name && grader.name !== "grader" ? `${grader.name} (${graderKind(grader)})` : graderKind(grader);
}

export function graderKind({ type, bundle }) {
  return type === "python" ? `Python${bundle ? " folder" : ""}` : humanize(type);
}

/** Shows a grader's or an environment's source, and then its other fields. A multi grader is shown part by part. */
export function graderSource({ source, graders = {}, bundle, ...others }) {
  const settings = Object.entries(others).filter(([key]) => key !== "name" && !(source != null && key === "type"));
  const listing = (text) => h("pre.listing", { tabindex: 0 }, text);
  return [
    Object.entries(graders).map(([key, part]) => [h("p", h("b", `Part: ${key}`)), graderSource(part)]),
    source != null && listing(source),
    bundle && note("This code also uses the other files of its uploaded folder."),
    settings.length > 0 && listing(JSON.stringify(Object.fromEntries(settings), null, 2)),
  ];
}
